import json

import numpy as np
import pytest

import tir
from tir.search import FEATURES, LearnedModel, training
from tir.search.features import TERMS
from tir.search.fitting import Sample, fitted, quality
from tir.search.model import PRICES


def machine_with_slow_loads(programs):
    """Made-up measurements, from prices that differ from those where training starts."""
    rng, scales = np.random.default_rng(0), np.array([8 if name == "loads" else 1 for name in FEATURES])
    for program in range(programs):
        for _ in range(6):
            rows = np.ones((2, len(FEATURES)))
            rows[:, : len(TERMS)] = rng.lognormal(-10, 0.7, (2, len(TERMS))) / PRICES
            yield Sample(program, rows, LearnedModel.untrained()(rows * scales).sum())


def test_fitting_learns_another_machines_prices():
    samples = list(machine_with_slow_loads(50))
    seen, unseen = samples[:240], samples[240:]
    assert quality(LearnedModel.untrained(), unseen).within < 0.8 < 0.9 < quality(fitted(seen), unseen).within


def test_measured_schedules_become_weights_that_the_search_takes(tmp_path, monkeypatch, capsys):
    func = tir.search.random_pipelines.random_pipeline(training.Random(3), 20000)
    monkeypatch.setattr(training, "drawn", lambda seed: (func, tir.Target.host()))
    data, weights = tmp_path / "times.jsonl", tmp_path / "weights.npz"
    assert training.main(["measure", str(data), "--programs", "1"]) == 0
    records = list(map(json.loads, data.read_text().splitlines()))
    assert len(records) > 2 and all(record["seconds"] > 0 for record in records)
    assert training.main(["fit", str(data), "-o", str(weights)]) == 2

    data.write_text("".join(json.dumps(record | {"program": n}) + "\n" for n in range(5) for record in records))
    assert training.main(["fit", str(data), "-o", str(weights)]) == 0
    assert "after training: rank correlation" in capsys.readouterr().out
    assert tir.autoschedule(func, model=weights).steps


def test_weights_for_other_features_are_refused(tmp_path):
    np.savez(tmp_path / "old.npz", features=np.array(FEATURES[1:]), **vars(LearnedModel.untrained()))
    with pytest.raises(tir.ScheduleError, match="other features"):
        LearnedModel.load(tmp_path / "old.npz")
