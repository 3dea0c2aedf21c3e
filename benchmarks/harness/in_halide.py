"""The workloads in Halide, translated from their programs, with fixed shapes and no assertions."""

import ctypes
import operator
import subprocess
import tempfile
from importlib.metadata import version
from pathlib import Path

import halide as hl
import numpy as np
from harness import workloads

import tir
from tir.ir.build import is_op
from tir.ir.expr import Const, Load, Op, Var
from tir.ir.stmt import AxisKind, Block
from tir.ir.visit import loads_in, walk

# The autoschedulers round these pipelines' reads up past the input, so they get a padded copy of it.
_MARGINS = {"harris": 64, "stencil_chain": 64}
_AVX2 = "x86-64-linux-sse41-avx-avx2-fma-f16c"
_TYPES = {"index": hl.Int(32), "float32": hl.Float(32), "float64": hl.Float(64), "int64": hl.Int(64)}
_TYPES |= {f"{sign}int{bits}": kind(bits) for sign, kind in (("", hl.Int), ("u", hl.UInt)) for bits in (8, 16, 32)}
_OPERATORS = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: operator.truediv,
    Op.FLOORDIV: operator.floordiv,
    Op.FLOORMOD: operator.mod,
    Op.MIN: hl.min,
    Op.MAX: hl.max,
    Op.NEG: operator.neg,
    Op.LT: operator.lt,
    Op.ABS: lambda x: hl.cast((x + 0).type(), hl.abs(x)),
    Op.FLOOR: hl.floor,
    Op.LOG: hl.log,
    Op.EXP: hl.exp,
    Op.ERF: hl.erf,
    Op.SQRT: hl.sqrt,
    Op.SIGMOID: lambda x: 1 / (1 + hl.exp(-x)),
}


def _expression(expr, known):
    """`known` maps variables to Halide's, and buffers to its functions. Halide lists the innermost index first."""
    if isinstance(expr, Var):
        return known[expr]
    if isinstance(expr, Const):
        return hl.cast(_TYPES[expr.dtype], hl.f64(expr.value) if expr.dtype.is_float else expr.value)
    if isinstance(expr, Load):
        source, indices = known[expr.buffer], expr.indices
        if all(is_op(index, Op.MAX) for index in indices):  # max(min(index, last), 0)
            source, indices = _with_edges(source, expr.buffer), [index.args[0].args[0] for index in indices]
        at = [_expression(index, known) for index in indices]
        for position, index in enumerate(indices):
            if index.has_load:  # Halide needs bounds for an index that depends on data.
                at[position] = hl.unsafe_promise_clamped(at[position], 0, expr.buffer.shape[position] - 1)
        return source[at[::-1]]
    if expr.op is Op.CAST:
        return hl.cast(_TYPES[expr.dtype], _expression(expr.args[0], known))
    if expr.op is Op.IF_THEN_ELSE and not isinstance(expr.args[2], Const):  # Halide evaluates both sides.
        clamped = {load.buffer: _with_edges(known[load.buffer], load.buffer) for load in loads_in(expr)}
        return hl.select(*[_expression(arg, known | clamped) for arg in expr.args])
    if expr.op is Op.IF_THEN_ELSE:  # It pads with a constant.
        _, load, outside = expr.args
        padded = hl.BoundaryConditions.constant_exterior(known[load.buffer], _expression(outside, known))
        return _expression(load, known | {load.buffer: padded})
    return _OPERATORS[expr.op](*[_expression(arg, known) for arg in expr.args])


def _with_edges(image, buffer):
    return hl.BoundaryConditions.repeat_edge(image, _ranges(buffer.shape))


def _ranges(shape):
    return [(0, extent) for extent in reversed(shape)]


def _reduction_domain(block, known):
    axes = block.axes_of(AxisKind.REDUCE)
    domain = hl.RDom(_ranges([axis.extent.lo for axis in axes]))
    known.update({axis.var: domain[number] for number, axis in enumerate(reversed(axes))})
    return domain


def _argmax(block, known, image, output):
    """A reduction of two values, for which Halide has a function of its own."""
    row, known[output] = hl.Var("row"), hl.Func(block.name)
    known[output][row] = hl.argmax(known[image][_reduction_domain(block, known)[0], row])[0]


def _cumsum(block, known, image, output):
    """A scan, which Halide writes as an update."""
    column, row, later = hl.Var("column"), hl.Var("row"), hl.RDom([(1, image.shape[1] - 1)])
    sums = known[output] = hl.Func(block.name)
    sums[column, row] = known[image][column, row]
    sums[later.x, row] += sums[later.x - 1, row]


def _stage(block, known):
    (store,) = block.body
    at = [hl.Var(f"d{number}") for number in range(len(store.indices))]
    known.update(zip(store.indices, at))
    at.reverse()
    result = hl.Func(block.name)
    if block.init:
        _reduction_domain(block, known)
        known[store.buffer] = partial = hl.Func(f"{block.name}_partial")
        partial[at] = _expression(block.init[0].value, known)
        partial[at] = _expression(store.value, known)
        result[at] = partial[at]  # The wrapper lets an autoscheduler keep a tile of the reduction in registers.
    else:
        result[at] = _expression(store.value, known)
    known[store.buffer] = result


_BY_HAND = {"argmax": _argmax, "cumsum": _cumsum}


def _fix_layout(parameter, shape, margin):
    stride = 1
    for dimension, extent in enumerate(reversed(shape)):
        parameter.dim(dimension).set_bounds(-margin, extent + 2 * margin).set_stride(stride)
        stride *= extent + 2 * margin


def _compile(name, autoscheduler, library):
    func = workloads.program(name)
    *inputs, output = func.params
    known = {buffer: hl.ImageParam(_TYPES[buffer.dtype], len(buffer.shape), buffer.name) for buffer in inputs}
    for buffer in inputs:
        _fix_layout(known[buffer], buffer.shape, _MARGINS.get(name, 0))
        known[buffer].set_estimates(_ranges(buffer.shape))
    for block in walk(*func.root.body):
        if isinstance(block, Block) and name in _BY_HAND:
            _BY_HAND[name](block, known, *func.params)
        elif isinstance(block, Block):
            _stage(block, known)
    _fix_layout(known[output].output_buffer(), output.shape, 0)
    known[output].set_estimates(_ranges(output.shape))
    (plugin,) = Path(hl.__file__).parent.glob(f"lib*/libautoschedule_{autoscheduler.lower()}.so")
    hl.load_plugin(str(plugin))
    target = hl.get_host_target() if workloads.target().cpu else hl.Target(_AVX2)
    target = target.with_feature(hl.TargetFeature.NoAsserts).with_feature(hl.TargetFeature.NoBoundsQuery)
    pipeline = hl.Pipeline(known[output])
    options = hl.AutoschedulerParams(autoscheduler, {"parallelism": str(tir.Target.host().cores)})
    pipeline.apply_autoscheduler(target, options)
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        pipeline.compile_to_object(f"{folder}/o.o", [known[buffer] for buffer in inputs], "pipeline", target)
        subprocess.run(["cc", "-shared", f"{folder}/o.o", "-o", f"{folder}/o.so", "-lm"], check=True)
        Path(folder, "o.so").replace(library)


class _Buffer(ctypes.Structure):
    """halide_buffer_t of HalideRuntime.h."""

    _fields_ = [
        *(("device", ctypes.c_uint64), ("device_interface", ctypes.c_void_p), ("host", ctypes.c_void_p)),
        *(("flags", ctypes.c_uint64), ("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16)),
        *(("dimensions", ctypes.c_int32), ("dim", ctypes.c_void_p), ("padding", ctypes.c_void_p)),
    ]

    def __init__(self, array, margin=0):
        self.array = array = np.pad(array, margin) if margin else array
        dims = [(-margin, extent, stride // array.itemsize, 0) for extent, stride in zip(array.shape, array.strides)]
        self.dims = np.array(dims[::-1], np.int32)
        code = "iuf".index(array.dtype.kind)
        super().__init__(0, None, array.ctypes.data, 0, code, 8 * array.itemsize, 1, array.ndim, self.dims.ctypes.data)


def prepare(name, arrays, autoscheduler):
    library = workloads.kept(name, f"{autoscheduler}.so", version("halide"))
    if not library.exists():
        _compile(name, autoscheduler, library)
    pipeline = ctypes.CDLL(str(library)).pipeline
    buffers = [*(_Buffer(array, _MARGINS.get(name, 0)) for array in arrays[:-1]), _Buffer(arrays[-1])]
    pointers = [ctypes.byref(buffer) for buffer in buffers]

    def call():
        pipeline(*pointers)
        return arrays[-1]

    return call
