"""Every operator, conversion and kind of access, as scalars and as vectors, against the interpreter."""

from operator import floordiv, mod

import numpy as np
import pytest
from support.standalone import TOOLCHAINS, run_standalone

import tir
from tir import te
from tir.codegen.emit import emit_lowered
from tir.ir import build as b
from tir.ir.dtype import BOOL, INDEX, dtype_of
from tir.ir.expr import ONE, ZERO, Buffer, Const, Op
from tir.ir.stmt import Block, For, Func, If, Store, loop_var
from tir.testing.assertions import results

DTYPES = [dtype_of(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
DTYPES += [dtype_of(name) for name in ("float16", "float32", "float64", "bool")]
COUNT = 256
ORDERS = (Op.LT, Op.LE, Op.EQ, Op.NE, Op.MIN, Op.MAX)
BITWISE = (Op.BIT_AND, Op.BIT_OR, Op.BIT_XOR)
DIVISIONS = (Op.FLOORDIV, Op.FLOORMOD, Op.TRUNCDIV, Op.TRUNCMOD)
RING = (Op.ADD, Op.SUB, Op.MUL)


def edge_values(dtype):
    """Sixteen of them."""
    if dtype.is_float:
        info = np.finfo(dtype)
        values = [np.nan, np.inf, -np.inf, 0, -0.5, 1.5, 2.5, -128.9, 255.5, 1 + 2**-11 + 2**-40, 3e-6, 65519.9]
        values += [info.smallest_subnormal, 2.0**31, -(2.0**63), 1.5 * 2.0**63]
    else:
        values = [dtype.lo, dtype.lo + 1, dtype.hi, dtype.hi - 1, dtype.hi // 2 + 1, dtype.hi // 3, 0, 1, 2, 3, 7]
        values = [dtype.wrap(value) for value in [*values, -1, -3, -7, dtype.bits, 100]]
    with np.errstate(over="ignore"):
        return np.array(values, dtype)


def operations(x, y):
    dtype = x.dtype.scalar
    values = [b.cast(to, x) for to in DTYPES if to is not dtype]
    values += [b.binary(op, x, y) for op in ORDERS]
    values += [b.select(b.lt(x, y), y, x), b.cast(dtype, b.unary(Op.NOT, b.binary(Op.OR, b.lt(x, y), b.eq(x, y))))]
    if dtype is BOOL:
        return values + [b.binary(op, x, y) for op in (*BITWISE, Op.AND, Op.OR)]
    values += [b.binary(op, x, y) for op in RING] + [b.unary(op, x) for op in (Op.ABS, Op.NEG)]
    values += [b.binary(Op.MAX, x, b.const(1, dtype)), b.binary(Op.MIN, b.const(2, dtype), x)]
    if dtype.is_float:
        return [*values, b.binary(Op.DIV, x, y), *(b.unary(op, x) for op in (Op.FLOOR, Op.CEIL, Op.ROUND, Op.SQRT))]
    values += [b.binary(op, x, y) for op in (*BITWISE, *DIVISIONS, Op.SHL, Op.SHR)]
    values += [b.binary(op, x, b.const(k, dtype)) for op in (*DIVISIONS, Op.SHL, Op.SHR) for k in (3, 4)]
    return values + [b.binary(Op.FLOORDIV, x, b.const(k, dtype)) for k in (0, -1)]


def function(inputs, outputs, body):
    return Func("main", (*inputs, *outputs), Block("root", (), tuple(body)))


def operator_case(dtype, widths):
    X, Y = (Buffer(name, (Const(COUNT),), dtype) for name in "XY")
    outputs, loops = [], []
    for lanes in widths:
        i = loop_var("i", Const(COUNT // lanes))
        at = (b.ramp(b.mul(i, lanes), ONE, lanes),)
        values = operations(b.load(X, at), b.load(Y, at))
        own = [Buffer(f"out{len(outputs) + n}", X.dims, value.dtype.scalar) for n, value in enumerate(values)]
        loops.append(For(i, Const(COUNT // lanes), tuple(map(Store, own, [at] * len(own), values))))
        outputs += own
    edges = edge_values(dtype)
    arguments = [np.repeat(edges, 16), np.tile(edges, 16), *(np.zeros(COUNT, out.dtype) for out in outputs)]
    return function((X, Y), outputs, loops), arguments


def access_case(dtype, lanes):
    """Each access reaches the very end of its array, where a sanitizer notices one lane too many."""
    count = Const(4 * lanes)
    X, Where = Buffer("X", (count,), dtype), Buffer("Where", (Const(lanes),), dtype_of("int32"))
    run, last = b.ramp(ZERO, ONE, lanes), 4 * lanes - 1
    where = b.cast(INDEX, b.load(Where, [run]))
    places = [b.ramp(Const(last - step * (lanes - 1)), Const(step), lanes) for step in (1, 2, 3, 4)]
    places += [b.ramp(Const(last), Const(step), lanes) for step in (-1, -2)]
    places += [where, b.add(b.floordiv(run, 2), last - (lanes - 1) // 2), b.minimum(b.add(run, last - 1), last)]
    outputs, body = [], []

    def store(at, value, mask=None):
        outputs.append(Buffer(f"out{len(outputs)}", (count,), dtype))
        write = Store(outputs[-1], (at,), value)
        body.append(If(mask, (write,)) if mask else write)

    for at in places:
        store(run, b.load(X, [at]))
        store(at, b.load(X, [run]))
    for at in (b.ramp(Const(last), ONE, lanes), b.ramp(Const(last - 2), Const(2), lanes), b.mul(where, 2)):
        inside = b.le(at, last)
        store(run, b.select(inside, b.load(X, [at]), b.const(1, dtype), Op.IF_THEN_ELSE))
        store(at, b.load(X, [run]), inside)
    rng = np.random.default_rng(0)
    arguments = [rng.integers(0, 2 if dtype is BOOL else 99, count.lo).astype(dtype)]
    arguments += [rng.permutation(count.lo)[:lanes].astype("int32"), *(np.ones(count.lo, dtype) for _ in outputs)]
    return function((X, Where), outputs, body), arguments


def check(toolchain, folder, cases):
    calls = [(emit_lowered(f, f"case{n}", toolchain.target, False), f, args) for n, (f, args) in enumerate(cases)]
    for (c, func, arguments), (status, got) in zip(calls, run_standalone(toolchain, folder, calls)):
        assert status == 0
        expected = results(lambda *values, func=func: tir.interpret(func, *values), arguments)
        for param, want, have in zip(func.params, expected, got):
            np.testing.assert_array_equal(have, want, f"{param.name} in {folder / c.name}.c")


# The host's compiler gets every type. The others get those whose code differs between compilers or targets.
SOME = [dtype_of(name) for name in ("int8", "float16", "float32")]
EVERYWHERE = {"gcc": DTYPES, "gcc-sanitized": [*SOME, dtype_of("uint16"), dtype_of("int64")]}


@pytest.mark.parametrize("name", TOOLCHAINS)
def test_operators_and_conversions(name, tmp_path):
    toolchain = TOOLCHAINS[name].require()
    widths = {dtype: (1, toolchain.target.vector_bytes // max(dtype.bytes, 4)) for dtype in DTYPES}
    check(toolchain, tmp_path, [operator_case(dtype, widths[dtype]) for dtype in EVERYWHERE.get(name, SOME)])


@pytest.mark.parametrize("name", TOOLCHAINS)
def test_strided_gathered_and_masked_accesses(name, tmp_path):
    toolchain = TOOLCHAINS[name].require()
    dtypes = [dtype_of(name) for name in ("bool", "int16", "float32", "int64")]
    check(toolchain, tmp_path, [access_case(dtype, min(toolchain.target.lanes(dtype), 16)) for dtype in dtypes])


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_every_byte_is_divided_by_a_constant(dtype):
    x, divisors = np.arange(256).astype(dtype), (3, 7, 100, np.iinfo(dtype).max)
    X = te.placeholder(256, dtype)
    outputs = [te.compute(256, lambda i, k=k, op=op: op(X[i], k)) for k in divisors for op in (floordiv, mod)]
    results = tir.build(te.function(X, outputs))(x)
    np.testing.assert_equal(list(results), [op(x, k) for k in divisors for op in (floordiv, mod)])
