"""The operations that benchmarks/rewriter.py times, in tir and in TVM."""

import tempfile
from functools import partial
from pathlib import Path

import tir


class Tir:
    name = "tir"
    imports = {  # noqa: RUF012
        "import": "import tir",
        "import, ready to replay": "import tir; tir.parse, tir.Schedule, tir.Trace",
        "import, ready to build": "import tir; tir.parse, tir.Schedule, tir.Trace, tir.build, tir.emit_c; import z3",
    }

    def __init__(self):
        self.parse, self.build = tir.parse, tir.build

    def replay(self, func, trace, remove_postproc=False):
        tir.Trace.from_json(trace).apply(sch := tir.Schedule(func), remove_postproc)
        return sch

    def load(self, kernel):
        """`tir.build` has loaded it."""

    def steps(self, func, data):
        trace = tir.Trace.from_json(data)
        replay = trace.replay(tir.Schedule(func))
        return [(step.name, partial(next, replay)) for step in trace.steps]

    def stages(self, sch):
        from tir.codegen.compiler import Compiler
        from tir.codegen.emit import emit_lowered

        target, made = tir.Target.host(), {}
        yield "postprocess", partial(tir.postproc.apply, sch)
        yield "print the program", sch.func.script
        yield "print the trace", lambda: str(sch.trace)
        yield "lower", lambda: made.update(lowered=tir.lower(sch, target))
        yield "emit C", lambda: made.update(c=emit_lowered(made["lowered"], "kernel", target))
        with tempfile.TemporaryDirectory() as folder:
            yield "compile C", partial(Compiler.find().shared_library, made["c"].source, made["c"].flags, Path(folder))


class Tvm:
    name = "TVM"
    imports = {"import": "import tvm"}  # noqa: RUF012

    def __init__(self):
        import tvm
        import tvm.script.tirx

        self.tvm, self.Trace = tvm, tvm.s_tir.schedule.Trace
        processor = tvm.target.codegen.llvm_get_system_cpu()
        self.target = tvm.target.Target({"kind": "llvm", "mcpu": processor, "num-cores": tir.Target.host().cores})

    def parse(self, text):
        return self.tvm.script.from_source(text, {"T": self.tvm.script.tirx})

    def replay(self, func, trace, remove_postproc=False):
        if remove_postproc:
            trace = tir.Trace.from_json(trace).without_postproc().to_json()
        self.Trace.apply_json_to_schedule(trace, sch := self.tvm.s_tir.Schedule(func))
        return sch

    def build(self, sch):
        return self.tvm.compile(sch.mod, self.target)

    def load(self, built):
        """LLVM makes the machine code only now."""
        return built["main"]

    def steps(self, func, data):
        from tir.schedule.instructions import written_arguments
        from tir.schedule.node_graph import write_index_map

        sch, handles = self.tvm.s_tir.Schedule(func), {}

        def theirs(value):
            if isinstance(value, tir.IndexMap):
                return self.tvm.ir.load_json(write_index_map(value, {}))
            return type(value)(map(theirs, value)) if isinstance(value, list | tuple) else handles.get(value, value)

        def take(method, outputs, loops, arguments):
            made = method(*loops, **arguments)
            handles.update(zip(outputs, made if isinstance(made, list) else [made]))

        for step in tir.Trace.from_json(data).steps:
            arguments = {key: theirs(value) for key, value in written_arguments(step).items()}
            loops = arguments.pop("loops", None) or arguments.pop("ordered_loops", ())
            method = getattr(sch, "get_sblock" if step.name == "get_block" else step.name)
            yield step.name, partial(take, method, step.outputs, loops, arguments)

    def stages(self, sch):
        from tvm.s_tir import meta_schedule

        steps = meta_schedule.postproc.Postproc.create("llvm")
        context = meta_schedule.TuneContext(sch.mod, target=self.target)
        for step in steps:
            step._initialize_with_tune_context(context)
        yield "postprocess", lambda: [step.apply(sch) for step in steps]
        yield "print the program", sch.mod.script
        yield "print the trace", lambda: str(sch.trace)
        mod = self.tvm.tirx.transform.BindTarget(self.target.with_host(self.target))(sch.mod)
        yield "lower", partial(self.tvm.tirx.get_tir_pipeline("s_tir")[0], mod)
