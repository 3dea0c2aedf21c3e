"""Printed text parses back to an equal function: samples, schedules, every lowering pass, and random expressions."""

import json
import pickle
import tomllib
from pathlib import Path
from random import Random

import pytest

import tir
from tir.ir import build
from tir.ir.dtype import BOOL, FLOAT32, INDEX, INT32, INT64, dtype_of
from tir.ir.expr import Buffer, Const, Op, Var, size_var
from tir.ir.limits import MAX_SIZE_INT32
from tir.ir.stmt import Block, For, Func, Let, Storage, Store, loop_var
from tir.testing.random_programs import random_program
from tir.testing.random_steps import random_schedule

DATA = Path(__file__).parents[1] / "data"


def assert_round_trips(func):
    text = func.script()
    again = tir.parse(text)
    assert again == func, text
    assert hash(again) == hash(func)


def function(body, *params):
    return Func("main", params, Block("root", (), body))


def test_samples():
    texts = [json.loads(line)["program"] for line in (DATA / "tvm/traces.jsonl").read_text().splitlines()]
    texts += [path.read_text() for path in (DATA / "tvm/scripts").glob("*.py")]
    cases = [tomllib.loads(path.read_text()) for path in (DATA / "hazards").glob("*.toml")]
    texts += [case["program"] for case in cases if case["expect"] != "invalid"]
    for text in dict.fromkeys(texts):
        func = tir.parse(text)
        assert_round_trips(func)
        assert pickle.loads(pickle.dumps(func)) == func


@pytest.mark.parametrize("seed", range(12))
def test_schedules_and_lowering(seed):
    rng = Random(seed)
    sch = tir.Schedule(random_program(rng), seed=seed)
    random_schedule(
        sch, rng, attempts=6, primitives=["split", "fuse", "reorder", "parallel", "vectorize", "compute_at"]
    )
    assert_round_trips(sch.func)
    seen = {}
    tir.lower(sch, tir.Target("x86-64-v3", cores=2), dump=lambda name, func: seen.setdefault(id(func.root), func))
    for func in seen.values():
        assert_round_trips(func)


BINARY = list(Op)[: list(Op).index(Op.NOT)]
TYPES = [BOOL, INDEX, INT32, INT64, FLOAT32, *map(dtype_of, ["int8", "uint16", "uint32", "uint64", "float16"])]
NUMBERS = [0, 1, -1, 2, 7, 255, 2**31 - 1, -(2**31), 2**31, 2**40, 2**63 - 1, 0.1, -0.0, 1e30, float("nan")]


def random_expr(rng, leaves, depth):
    if depth == 0 or rng.random() < 0.1:
        return rng.choice(leaves) if rng.random() < 0.7 else build.const(rng.choice(NUMBERS), rng.choice(TYPES))
    a, b, c = (random_expr(rng, leaves, depth - 1) for _ in range(3))
    makers = [
        *[lambda: build.binary(rng.choice(BINARY), a, build.cast(a.dtype, b))] * 5,
        lambda: build.cast(rng.choice(TYPES), a),
        lambda: build.unary(rng.choice([Op.NEG, Op.NOT, Op.ABS, Op.EXP]), a),
        lambda: build.select(build.cast(BOOL, c), a, build.cast(a.dtype, b), rng.choice([Op.SELECT, Op.IF_THEN_ELSE])),
        lambda: build.load(leaves[-1].buffer, [build.address(a)]),
    ]
    try:
        return rng.choice(makers)()
    except tir.ProgramError:
        return a


def test_random_expressions():
    rng = Random(0)
    n, m = size_var("n", MAX_SIZE_INT32), size_var("m")
    i, j = loop_var("i", Const(100)), loop_var("j", n)
    table, other = Buffer("A", (n,), INT32), Buffer("M", (m,), dtype_of("float16"))
    leaves = [i, j, n, m, build.cast(INT32, i), build.load(other, [0]), build.load(table, [i])]
    for _ in range(1500):
        value = random_expr(rng, leaves, rng.randrange(1, 4))
        output = Buffer("Y", (), value.dtype)
        nest = For(i, Const(100), (For(j, n, (Store(output, (), value),)),))
        assert_round_trips(function((nest,), table, other, output))


def test_an_index_that_could_wrap_is_widened():
    i, output = loop_var("i", Const(8)), Buffer("Y", (Const(7),), INT32)
    store = Store(output, (build.floormod(build.mul(i, 1_500_000_001), 7),), Const(1, INT32))
    func = function((For(i, Const(8), (store,)),), output)
    assert "Y[T.int64(i) * 1500000001 % 7] = 1" in func.script()
    assert_round_trips(func)


def test_names_are_made_legal_and_distinct():
    buffers = [Buffer(name, (Const(2),), INT32) for name in ("X.rf", "X_rf", "for", "T", "2", "ﬁ", "fi", "größe")]
    outer, inner = loop_var("X_rf", Const(2)), loop_var("X_rf", Const(2))
    stores = tuple(Store(buffer, (outer,), build.cast(INT32, inner)) for buffer in buffers)
    block = Block('a "quoted"\nname \\ \ud800', (), stores, storage=Storage(outer, "register"))
    func = function((For(outer, Const(2), (For(inner, Const(2), (block,)),)),), *buffers)
    assert_round_trips(func)
    names = [param.name for param in tir.parse(func.script()).params]
    assert names == ["X_rf", "X_rf_1", "for_", "T_", "v2", "fi", "fi_1", "größe"]


def test_lets_keep_their_kind():
    i, output = loop_var("i", Const(4)), Buffer("Y", (Const(8),), INT32)
    exact, wrapping = Var("x", INDEX), Var("y", INT32)
    body = (Let(exact, build.add(i, 1)), Let(wrapping, build.cast(INT32, i)), Store(output, (exact,), wrapping))
    assert_round_trips(function((For(i, Const(4), body),), output))


@pytest.mark.parametrize(
    ("old", "new", "equal"),
    [
        ("row", "line", True),
        ("best", "top", True),
        ('"scan"', '"search"', False),
        ("384", "385", False),
        ("= -1", "= -2", False),
        (">=", ">", False),
        ("T.serial(8)", "T.parallel(8)", False),
        ("axis.reduce", "axis.opaque", False),
        ("best_at[r], c", "best_at[r], r", False),
        ('"tir.noalias": True', '"tir.noalias": False', False),
    ],
)
def test_equality_ignores_only_names(old, new, equal):
    text = (DATA / "tvm/scripts/argmax_classic.py").read_text()
    assert old in text
    assert (tir.parse(text) == tir.parse(text.replace(old, new))) == equal
