"""The least time that each workload can take here, from the measured peaks of arithmetic and of memory."""

import ctypes
import math
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
from harness import workloads
from harness.timing import milliseconds

from tir.codegen.arguments import aligned_zeros
from tir.codegen.compiler import Compiler
from tir.ir.build import is_op
from tir.ir.expr import Op
from tir.ir.stmt import Block
from tir.ir.visit import walk


@cache
def _library():
    target = workloads.target()
    flags = ("-O2", "-fopenmp", "-ffp-contract=fast", f"-DBYTES={target.vector_bytes}", *target.flags)
    with tempfile.TemporaryDirectory() as folder:
        path = Compiler.find().shared_library(Path(__file__).with_suffix(".c").read_text(), flags, Path(folder))
        library = ctypes.CDLL(str(path))
    library.multiply_add.argtypes, library.multiply_add.restype = [ctypes.c_int64, ctypes.c_void_p], ctypes.c_int64
    library.move.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]
    return library


@cache
def peak_gflops():
    sink = np.array([0.5, 1, 0], np.float32)

    def call():
        return _library().multiply_add(200_000, sink.ctypes.data)

    return call() / milliseconds(call, 0.3) / 1e6


def _product_operations(func):
    """Two for each term of a sum of products of floats."""
    reductions = [block for block in walk(func.root) if isinstance(block, Block) and block.init]
    products = [block for block in reductions if is_op(block.body[0].value.args[-1], Op.MUL)]
    products = [block for block in products if block.body[0].value.dtype.is_float]
    return sum(2 * math.prod(axis.extent.lo for axis in block.axes) for block in products)


def _moving_time(arrays):
    """Of a loop that reads and writes about as many bytes as the workload must."""
    read, written = sum(array.nbytes for array in arrays[:-1]), arrays[-1].nbytes
    streams = min(max(round(read / written), 1), 8)
    length = (read + written) // (streams + 1)
    source, target = aligned_zeros([streams * length], "uint8"), aligned_zeros([length], "uint8")
    source[...] = 1  # Pages that were never written are all one page.
    args = source.ctypes.data, target.ctypes.data, length // workloads.target().vector_bytes, streams
    return milliseconds(lambda: _library().move(*args), 0.1)


def limit(name, arrays):
    arithmetic = _product_operations(workloads.program(name)) / peak_gflops() / 1e6
    ms, bound = max((arithmetic, "FLOP"), (_moving_time(arrays), "memory"))
    return {"ms": ms, "bound": bound, "gflops": peak_gflops()}
