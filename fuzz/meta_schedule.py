"""Samples traces from TVM's own search space, on many operators, and replays them here. It needs the `peers` extra.

python fuzz/meta_schedule.py make FILE [--each N]   # records like those of tests/data/tvm/traces.jsonl
python fuzz/meta_schedule.py check FILE [NAME ...]  # the same loop nests, before and after the postprocessors
"""

import argparse
import json
import sys
import types
from pathlib import Path

import numpy as np

import tir
from tir.testing.assertions import difference, results

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.corpus import outline, plain_arrays  # noqa: E402


def operators():
    """By name, a function that gives the inputs and outputs of a tensor expression."""
    from tvm import te, topi
    from tvm.s_tir.meta_schedule.testing import te_workload as workload

    def of(operator, *shapes, dtype="float32"):
        def tensors():
            inputs = [te.placeholder(shape, dtype, name) for shape, name in zip(shapes, "XWGHK")]
            outputs = operator(*inputs)
            return [*inputs, *(outputs if isinstance(outputs, list | tuple) else [outputs])]

        return tensors

    def gather():
        table, where = te.placeholder((100, 48), name="X"), te.placeholder((20, 6), "int32", "W")
        return [table, where, topi.sum(topi.take(table, where, axis=0), 1)]

    nn, image, ones, twos = topi.nn, (1, 8, 14, 14), (1, 1), (2, 2)
    return {
        "batch_matmul": of(nn.batch_matmul, (4, 24, 32), (4, 40, 32)),
        "attention": of(lambda q, k, v: nn.batch_matmul(nn.softmax(nn.batch_matmul(q, k)), v), *[(2, 24, 24)] * 3),
        "mlp": of(lambda x, w, v: nn.dense(nn.relu(nn.dense(x, w)), v), (16, 32), (48, 32), (24, 48)),
        "matvec": of(nn.dense, (1, 96), (80, 96)),
        "layer_norm": of(lambda x, g, b: nn.layer_norm(x, g, b, [1]), (12, 96), (96,), (96,)),
        "rms_norm": of(lambda x, g: nn.rms_norm(x, g, [1]), (6, 128), (128,)),
        "group_norm": of(lambda x, g, b: nn.group_norm(x, g, b, 4, 1, [2, 3]), image, (8,), (8,)),
        "log_softmax": of(nn.log_softmax, (10, 72)),
        "column_softmax": of(lambda x: nn.softmax(x, 0), (30, 24)),
        "avg_pool": of(lambda x: nn.pool2d(x, (3, 3), twos, ones, (1, 1, 1, 1), "avg", count_include_pad=False), image),
        "global_pool": of(lambda x: nn.global_pool(x, "avg"), image),
        "adaptive_pool": of(lambda x: nn.adaptive_pool(x, (4, 4), "max"), image),
        "lrn": of(lambda x: nn.lrn(x, 5), image),
        "group_conv": of(lambda x, w: nn.group_conv2d_nchw(x, w, 1, 1, 1, 4), image, (16, 2, 3, 3)),
        "dilated_conv": of(lambda x, w: nn.conv2d_nchw(x, w, 2, 2, 2), image, (12, 8, 3, 3)),
        "conv1d_transposed": of(lambda x, w: nn.conv1d_transpose_ncw(x, w, 2, 1, "float32", 0), (1, 6, 20), (6, 8, 3)),
        "conv_pool": of(
            lambda x, w: nn.pool2d(nn.relu(nn.conv2d_nchw(x, w, 1, 1, 1)), twos, twos, ones, (0,) * 4, "max"),
            image,
            (8, 8, 3, 3),
        ),
        "conv3d": lambda: workload.conv3d_ndhwc(1, 6, 8, 8, 3, 8, 3, 2, 1),
        "conv_bn_relu": lambda: workload.conv2d_nhwc_bn_relu(1, 12, 12, 3, 16, 3, 2, 1),
        "capsule": lambda: workload.conv2d_capsule_nhwijc(1, 6, 6, 4, 4, 3, 2, 1),
        "transposed_batch_matmul": lambda: workload.transpose_batch_matmul(1, 16, 4, 12),
        "upsampling": of(lambda x: nn.upsampling(x, 2, 2), image),
        "bilinear": of(lambda x: topi.image.resize2d(x, [0.0] * 4, (20, 20)), image),
        "depth_to_space": of(lambda x: nn.depth_to_space(x, 2), image),
        "concatenate": of(lambda x, y: topi.tanh(topi.concatenate([x, y], 1)), (12, 20), (12, 13)),
        "reshape_sum": of(lambda x: topi.sum(topi.reshape(topi.transpose(x), (35, 24)), 0), (28, 30)),
        "variance": of(lambda x: topi.sum(topi.power(x - topi.sum(x, 1, True) / 60.0, 2.0), 1), (9, 60)),
        "total": of(topi.sum, (36, 50)),
        "argmin": of(lambda x: topi.argmin(x, 0), (48, 10)),
        "int_max": of(lambda x: topi.max(x, (0, 2)), (12, 5, 40), dtype="int32"),
        "mirror_pad": of(lambda x: nn.mirror_pad(x, (2, 3), (1, 2)), (17, 29)),
        "embedding_bag": gather,
    }


def make(path, each):
    import tvm
    from tvm.s_tir import Schedule
    from tvm.s_tir import meta_schedule as ms

    # Importing the tensor intrinsics takes a minute, and a plain CPU target uses none.
    sys.modules["tvm.s_tir.tensor_intrin"] = types.ModuleType("tensor_intrin")

    def nest(sch):
        return outline(tir.parse(sch.mod.script()))

    with open(path, "w") as file:
        for name, tensors in operators().items():
            # Printing renames buffers that share a name, and blocks are named after buffers.
            func = tvm.script.from_source(tvm.te.create_prim_func(list(tensors())).script())
            target = tvm.target.Target({"kind": "llvm", "num-cores": 4})
            context = ms.TuneContext(mod=func, target=target, space_generator="post-order-apply", rand_state=1)
            spaces = context.generate_design_space()
            for number in range(each):
                steps = spaces[number % len(spaces)].trace.simplified(True).insts
                sch = Schedule(context.mod, seed=number + 1)
                tvm.s_tir.schedule.Trace(steps, {}).apply_to_schedule(sch, True)
                sch.enter_postproc()
                before = nest(sch)
                if all(postproc.apply(sch) for postproc in context.space_generator.postprocs):
                    record = {"name": f"{name}/{number}", "program": context.mod.script(), "trace": sch.trace.as_json()}
                    record |= {"python": str(sch.trace), "before": before, "after": nest(sch)}
                    print(json.dumps(record, default=lambda number: number.value), file=file)


def check(record, compiled):
    func, trace = tir.parse(record["program"]), tir.Trace.from_json(record["trace"])
    whole, afresh = tir.Schedule(func), tir.Schedule(func)
    trace.apply(afresh, remove_postproc=True)
    assert outline(afresh.func) == record["before"], "the loop nest differs before the postprocessors"
    assert tir.postproc.apply(afresh) and outline(afresh.func) == record["after"], "the postprocessors differ"
    tir.Trace.parse(record["python"]).apply(whole)
    assert outline(whole.func) == record["after"], "the loop nest differs"
    if compiled:
        arrays = plain_arrays(func, np.random.default_rng(0))
        found = difference(func, *[results(tir.build(program, fma=False), arrays) for program in (func, whole)])
        assert not found, found
    tir.verify(func, tir.parse(whole.func.script()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["make", "check"])
    parser.add_argument("file")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--each", type=int, default=8, help="traces for each operator")
    parser.add_argument("--no-c", action="store_true", help="do not build and run them")
    options = parser.parse_args()
    if options.action == "make":
        return make(options.file, options.each)
    records = [json.loads(line) for line in Path(options.file).read_text().splitlines()]
    records = [record for record in records if record["name"].startswith((*options.names,) or "")]
    failures = 0
    for record in records:
        try:
            check(record, not options.no_c)
        except (AssertionError, tir.Error) as error:
            failures += 1
            print(f"{record['name']}: {type(error).__name__}: {str(error)[:300]}", flush=True)
    print(f"{len(records) - failures} of {len(records)} pass")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
