import base64
import json
from pathlib import Path

import pytest

import tir

DATABASE = Path(__file__).parents[1] / "data/tvm/database"
MATMUL = (DATABASE / "matmul.py").read_text()
WORKLOAD = (DATABASE / "database_workload.json").read_text().strip()
ARRAYS = [["TENSOR", "float32", shape] for shape in ([64, 48], [48, 96], [64, 96])]


def record(label, times, workload=0, target=None, arrays=ARRAYS):
    return json.dumps([workload, [[[["GetSBlock", [], [label, "main"], ["b0"]]], []], times, target, arrays]])


def best(folder, records, workloads=(WORKLOAD,), program=MATMUL, ending="\n"):
    (folder / "database_workload.json").write_text("\n".join(workloads) + "\n")
    (folder / "database_tuning_record.json").write_text("\n".join(records) + ending, "utf-8", newline="")
    return tir.Trace.load(folder, program and tir.parse(program)).steps[0].arguments["name"]


def edited_workload(old, new):
    key, encoded = json.loads(WORKLOAD)
    return json.dumps([key, base64.b64encode(base64.b64decode(encoded).replace(old, new)).decode()])


def test_tvms_own_database():
    records = [json.loads(line)[1] for line in (DATABASE / "database_tuning_record.json").read_text().splitlines()]
    fastest = tir.Trace.from_json(min(records, key=lambda record: sum(record[1]) / len(record[1]))[0])
    assert tir.Trace.load(DATABASE, tir.parse(MATMUL)) == fastest == tir.Trace.load(DATABASE)


def test_the_least_mean_among_successful_cpu_trials_wins(tmp_path):
    records = [
        "\ufeff" + record("uneven", [1, 9]) + "\r",
        record("failed", [10000000000]),
        "",
        record("never run", None),
        record("gpu", [0.1], target={"kind": "cuda"}),
        record("best", [4, 4], target={"kind": "llvm"}, arrays=None),
        record("other arrays", [0.1], arrays=ARRAYS[::-1]),
    ]
    assert best(tmp_path, records) == "best"


def test_records_are_paired_with_their_program(tmp_path):
    workloads = [edited_workload(b'"C"', b'"D"'), edited_workload(b"prim.Mul", b"prim.Sub"), WORKLOAD]
    records = [record("renamed", [1], 0), record("subtracts", [2], 1), record("multiplies", [3], 2)]
    assert best(tmp_path, records, workloads) == "multiplies"
    assert best(tmp_path, records, workloads, MATMUL.replace("] * B", "] - B")) == "subtracts"
    with pytest.raises(tir.ScheduleError, match="holds 3 programs"):
        best(tmp_path, records, workloads, None)
    with pytest.raises(tir.ScheduleError, match="no successful CPU trial of a program"):
        best(tmp_path, records, workloads, MATMUL.replace("48", "40"))


def test_programs_that_differ_only_in_a_constant(tmp_path):
    workloads = [edited_workload(b'"value": 0.0', b'"value": 1.0'), WORKLOAD]
    records = [record("from one", [1], 0), record("from zero", [2], 1)]
    assert best(tmp_path, records, workloads) == "from zero"
    assert best(tmp_path, records, workloads, MATMUL.replace("float32(0.0)", "float32(1.0)")) == "from one"


def test_a_tuner_may_have_been_interrupted(tmp_path):
    with pytest.warns(UserWarning, match="unfinished last line"):
        assert best(tmp_path, [record("whole", [2]), record("cut", [1])[:40]], ending="") == "whole"


@pytest.mark.parametrize("line", ["[0, [", "[0, 1]", record("a", ["1"]), record("a", [1], workload=5)])
def test_a_bad_record_is_refused_with_its_line(tmp_path, line):
    with pytest.raises(tir.ScheduleError, match=r"database_tuning_record.json:2: "):
        best(tmp_path, [record("good", [1]), line])
