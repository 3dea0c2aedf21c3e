"""The workloads in TVM, under the best traces of its own tuner."""

import json

import tvm
from harness import workloads
from tvm.script import tirx

import tir


def _function(name):
    """TVM 0.27 reads only its newer spelling."""
    text = workloads.source(name).partition("@T.prim_func")[2]
    text = text.replace("T.block(", "T.sblock(").replace("T.alloc_buffer(", "T.sblock_alloc_buffer(")
    function = tvm.script.from_source(f"@T.prim_func(s_tir=True){text}", {"T": tirx})
    return function.with_attr("tirx.noalias", True)


def prepare(name, arrays):
    if not (trace := workloads.tvm_trace(name)):
        return None
    library = workloads.kept(name, "tvm.so", tvm.__version__, trace.read_text())
    if not library.exists():
        schedule = tvm.s_tir.Schedule(_function(name))
        tvm.s_tir.schedule.Trace.apply_json_to_schedule(json.loads(trace.read_text()), schedule)
        processor = tvm.target.codegen.llvm_get_system_cpu()
        target = tvm.target.Target({"kind": "llvm", "mcpu": processor, "num-cores": tir.Target.host().cores})
        tvm.compile(schedule.mod, target).export_library(str(partial := library.with_suffix(".partial.so")))
        partial.replace(library)
    function = tvm.runtime.load_module(str(library))["main"]
    tensors = [tvm.runtime.from_dlpack(array) for array in arrays]

    def call():
        function(*tensors)
        return arrays[-1]

    return call
