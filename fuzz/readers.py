"""Fuzzes a reader with atheris: `python fuzz/readers.py program|trace|database CORPUS_FOLDER [libFuzzer options]`.

An input may end in nothing but `tir.Error`, within 1 GiB and 5 s of CPU. What does load must save and load back equal.
"""

import base64
import json
import os
import random
import re
import signal
import sys
import tempfile
import time
import tomllib
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tir"]):
    import tir
    import tir.ir.equal
    import tir.schedule.database
    import tir.schedule.trace
    import tir.script.parser

DATA = Path(__file__).parent.parent / "tests" / "data"
CPU_SECONDS = 5
RECORDS = [json.loads(line) for line in (DATA / "tvm/traces.jsonl").read_text().splitlines()]
MATMUL = tir.load(DATA / "tvm/database/matmul.py")
PROGRAMS = {record["name"]: record["program"] for record in RECORDS}
PROGRAMS |= {path.stem: tomllib.loads(path.read_text())["program"] for path in sorted(DATA.glob("hazards/*.toml"))}
TOKEN = re.compile(rb'\w+|"[\w.]*"|\s+|.', re.DOTALL)
EDGES = b'0 -1 1 2147483648 9223372036854775807 1e999 0.5 None null true [] {} () "" "None" * ** ~ not'.split()


def read_program(path):
    func = tir.load(path)
    text = func.script()
    try:
        again = tir.parse(text)
    except tir.Error as error:
        raise AssertionError(f"the printed text does not parse:\n{text}") from error
    assert again == func, f"the printed text parses to another function:\n{text}"


@cache
def program_named(name):
    return tir.parse(PROGRAMS[name])


def read_trace(path):
    """A last comment names the program to replay it on."""
    trace = tir.Trace.load(path)
    str(trace)
    with suppress(tir.Error):
        json.dumps(trace.to_json())
    name = path.read_bytes().rpartition(b"# ")[2].strip().decode(errors="replace")
    trace.apply(tir.Schedule(program_named(name) if name in PROGRAMS else MATMUL, seed=0))


def read_database(path):
    """The first line is a program's node graph, in the clear so that mutations reach it, or a workload as it stands."""
    workload, _, records = path.read_bytes().partition(b"\n")
    if workload.startswith(b"{"):
        workload = json.dumps(["0", base64.b64encode(bytes(8) + workload).decode()]).encode()
    (path.parent / "database_workload.json").write_bytes(workload + b"\n")
    (path.parent / "database_tuning_record.json").write_bytes(records)
    with suppress(tir.Error):
        tir.Trace.load(path.parent)
    tir.Trace.load(path.parent, MATMUL)


def program_seeds():
    yield from (path.read_text() for path in sorted(DATA.rglob("*.py")))
    yield from dict.fromkeys(PROGRAMS.values())


def trace_seeds():
    for record in RECORDS[::4]:
        yield from (f"{record['python']}\n# {record['name']}", json.dumps(record["trace"]))
    for path in sorted(DATA.glob("hazards/*.toml")):
        yield f"{tomllib.loads(path.read_text())['steps']}\n# {path.stem}"


def database_seeds():
    workload = (DATA / "tvm/database/database_workload.json").read_text().strip()
    graph = json.dumps(json.loads(base64.b64decode(json.loads(workload)[1])[8:]))
    for record in (DATA / "tvm/database/database_tuning_record.json").read_text().splitlines()[:3]:
        yield from (f"{graph}\n{record}\n", f"{workload}\n{record}\n")


def mutator(seeds):
    """Changes whole tokens and lines most of the time: changed bytes rarely get past Python's or JSON's syntax."""
    words = sorted({token for seed in seeds for token in TOKEN.findall(seed) if len(token) < 40})
    words += [name.encode() for name in tir.script.operators.FUNCTIONS]
    words += [name.encode() for name in tir.schedule.state.PRIMITIVES]
    lines = sorted({line for seed in seeds for line in seed.splitlines() if len(line) < 4000})

    def mutate(data, max_size, seed):
        rng = random.Random(seed)
        choice = rng.random()
        if choice < 0.15 or not data:
            return atheris.Mutate(data, max_size)
        if choice < 0.35:
            parts = data.split(b"\n")
            at = rng.randrange(len(parts))
            indent = parts[at][: len(parts[at]) - len(parts[at].lstrip())]
            parts[at : at + rng.randrange(2)] = [indent + rng.choice(rng.choice([lines, parts])).lstrip()]
            return b"\n".join(parts)[:max_size]
        tokens = TOKEN.findall(data)
        at = rng.choice([n for n, token in enumerate(tokens) if len(token.strip()) > 1 or token.isalnum()] or [0])
        start = rng.randrange(len(tokens))
        span = b"".join(tokens[start : start + rng.randrange(1, 12)])
        wrapped = b"T.%b(%b)" % (rng.choice(words), tokens[at])
        joined = tokens[at] + rng.choice(b"+ - * // % < & >> , /".split()) + rng.choice([span, *EDGES[:7]])
        tokens[at] = rng.choice([rng.choice(words), rng.choice(EDGES), tokens[start], span, wrapped, joined])
        return b"".join(tokens)[:max_size]

    return mutate


def too_slow(signum, frame):
    raise AssertionError(f"an input took more than {CPU_SECONDS} s of CPU")


def main(which, corpus, *options):
    read, make_seeds = {
        "program": (read_program, program_seeds),
        "trace": (read_trace, trace_seeds),
        "database": (read_database, database_seeds),
    }[which]
    seeds = [seed.encode() for seed in make_seeds()]
    if not os.path.exists(corpus):
        os.makedirs(corpus)
        for number, seed in enumerate(seeds):
            Path(corpus, f"seed{number}").write_bytes(seed)
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPROF, too_slow)
    path = Path(tempfile.mkdtemp(), "input")

    def test_one(data):
        path.write_bytes(data)
        started = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            with suppress(tir.Error):
                read(path)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        assert time.process_time() - started < CPU_SECONDS

    arguments = [sys.argv[0], corpus, "-rss_limit_mb=1024", "-max_len=32768", *options]
    atheris.Setup(arguments, test_one, custom_mutator=mutator(seeds))
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
