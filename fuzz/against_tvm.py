"""Takes the same steps in tir and in TVM 0.27, and compares the loop nests. Needs a Python that has both.

python fuzz/against_tvm.py cases [WORD] [--show] [--record]     the schedules of tests/data/primitives
python fuzz/against_tvm.py random FIRST_SEED COUNT [--only PRIMITIVE,...] [--show]
"""

import argparse
import collections
import json
import multiprocessing
import random
import re
import signal
import sys
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import tvm
from support.nests import RECORD, cases, outline
from tvm.script import tirx

import tir
from tir.analysis.accesses import accesses
from tir.analysis.sources import self_contained
from tir.analysis.verifier import verify_program
from tir.ir.visit import allocated_buffers
from tir.schedule.state import PRIMITIVES
from tir.schedule.step import BlockRef, IntRef, LoopRef
from tir.testing.assertions import assert_same_answer
from tir.testing.random_programs import random_program
from tir.testing.random_steps import draw_step, rewriting_primitives, weighted_choice
from tir.testing.random_values import random_arguments

_DIE_QUIETLY = (signal.SIGSEGV, signal.SIG_DFL)
AGREED = ("same nest", "both refuse", "only tir accepts", "counterexample", "TVM is wrong")
WRONG_IN_TVM = ("counterexample", "TVM is wrong", "refused, and TVM is wrong")
tvm.s_tir.Schedule.get_block = tvm.s_tir.Schedule.get_sblock


def tvm_schedule(text):
    """TVM 0.27 reads only its newer spelling."""
    text = text.partition("@T.prim_func")[2].replace("T.block", "T.sblock")
    text = text.replace("T.alloc_buffer(", "T.sblock_alloc_buffer(")
    text = re.sub(r"(?m)^( +\w+): (T\.\w+) = ", r"\1: T.let[\2] = ", text)
    return tvm.s_tir.Schedule(tvm.script.from_source(f"@T.prim_func(s_tir=True){text}", {"T": tirx}))


def text_of(theirs):
    """Without the strides that `cache_index` gives its tables, which do not fit their shapes."""
    return theirs.mod["main"].script().replace(", strides=(1,)", "")


def reads_unwritten(func):
    answers = [self_contained(accesses(func, buffer), 0) for buffer in allocated_buffers(func.root)]
    return any(isinstance(answer, tir.Counterexample) for answer in answers)


def goes_wrong(before, theirs):
    """Does TVM's program, read and run by tir, break a rule or give another answer?"""
    if not tvm.s_tir.analysis.verify_well_formed(theirs.mod["main"], assert_mode=False):
        return True
    try:
        after = tir.parse(text_of(theirs))
    except tir.ProgramError as error:
        return "is not defined" in str(error)
    if [repr(param.shape) for param in after.params] != [repr(param.shape) for param in before.params]:
        return False
    try:
        verify_program(after)
        if reads_unwritten(after) and not reads_unwritten(before):
            return True
        for seed in range(4):
            assert_same_answer(before, after, random_arguments(before, random.Random(seed)))
    except (tir.Error, AssertionError) as error:
        return not re.search("z3 found neither|may be outside|does not model", str(error))
    return False


def verdict(before, ours, theirs, our_error, their_error):
    if their_error:
        return "both refuse" if our_error else "only tir accepts"
    if not our_error and outline(ours.func.script()) == outline(text_of(theirs)):
        return "same nest"
    wrong = goes_wrong(before, theirs)
    if not our_error:
        return "TVM is wrong" if wrong else "another nest"
    if our_error.counterexample:
        return "counterexample" if wrong else "harmless counterexample"
    return "refused, and TVM is wrong" if wrong else "only TVM accepts"


def attempt(action, errors):
    try:
        action()
    except errors as error:
        return error
    return None


def report(name, result, ours, theirs, our_error, their_error, show):
    if show or result not in AGREED[:2]:
        reason = our_error or str(their_error or "").strip().rpartition("\n")[2]
        if result == "another nest":
            reason = f"{outline(ours.func.script())}, not {outline(text_of(theirs))}"
        print(f"{name}: {result}: {str(reason)[:400]}", flush=True)
    if show:
        print(ours.func, re.sub(r"(?m)^ *(#|T\.reads|T\.writes).*\n", "", text_of(theirs)), sep="\n", flush=True)


def compare_case(case, show):
    """Gives the verdict, and TVM's nest if it has a right one."""
    ours, theirs = tir.Schedule(tir.parse(case.program)), tvm_schedule(case.program)
    printed = text_of(theirs)
    errors = attempt(lambda: case.run(ours), tir.ScheduleError), attempt(lambda: case.run(theirs), Exception)
    if not any(errors):  # As a user would bring it: TVM's own text and trace.
        ours, trace = tir.Schedule(tir.parse(printed)), json.dumps(theirs.trace.as_json(), default=lambda n: n.value)
        errors = attempt(lambda: tir.Trace.from_json(trace).apply(ours), tir.ScheduleError), None
    result = verdict(ours.original, ours, theirs, *errors)
    report(case.name, result, ours, theirs, *errors, show)
    nest = None if errors[1] or result in WRONG_IN_TVM else outline(text_of(theirs))
    return [(case.name.partition("/")[0], result)], nest


def in_child(function, calls):
    """The result of each call. Some steps crash TVM, so they run in a process that can be replaced."""
    pool = None
    for arguments in calls:
        pool = pool or ProcessPoolExecutor(1, multiprocessing.get_context("fork"), signal.signal, _DIE_QUIETLY)
        try:
            yield pool.submit(function, *arguments).result()
        except (BrokenProcessPool, tvm.error.InternalError):
            pool = None
            yield [("(any)", "TVM crashes")], None


class Mirror:
    """TVM's schedule, with its handle for each of ours."""

    def __init__(self, ours):
        self.theirs, self.handles = tvm_schedule(ours.func.script()), {}
        self.ours, self.followed = ours, 0

    def translated(self, value):
        if isinstance(value, BlockRef | LoopRef | IntRef):
            return self.handles[value]
        return type(value)(map(self.translated, value)) if type(value) in (list, tuple) else value

    def call(self, name, band, arguments):
        given = {key: self.translated(value) for key, value in arguments.items()}
        if callable(index_map := given.get("index_map")) and name != "transform_layout":
            rank = len(self.ours.get(arguments["block"]).axes)
            given["index_map"] = tvm.tirx.IndexMap.from_func(index_map, ndim=rank, index_dtype="int32")
        return getattr(self.theirs, name)(*self.translated(band), **given)

    def follow_queries(self):
        for step in self.ours.steps[self.followed :]:
            if step.name.startswith("get_"):
                found = self.call(step.name, [], step.arguments)
                self.handles.update(zip(step.outputs, found if isinstance(found, list) else [found], strict=True))
        self.followed = len(self.ours.steps)


def compare_random(seed, names, show):
    """Goes on from each step that both take alike."""
    rng, results = random.Random(seed), []
    drawn = random_program(rng, dtypes=("int32", "float32", "int64"))
    ours = tir.Schedule(drawn if seed % 2 else tir.parse(rng.choice(cases()).program))
    try:
        mirror = Mirror(ours)
    except Exception:
        return [("(any)", "TVM does not read it")], None
    for _ in range(12):
        name, before, count = weighted_choice(rng, names), ours.func, len(ours.steps)
        try:
            band, arguments = draw_step(ours, rng, name)
        except tir.ScheduleError:
            continue
        if attempt(mirror.follow_queries, Exception):
            break
        earlier, call = mirror.theirs.copy(), PRIMITIVES[name].method
        their_error = attempt(lambda: mirror.call(name, band, arguments), Exception)  # noqa: B023
        our_error = attempt(lambda: call(ours, *band, **arguments), tir.ScheduleError)  # noqa: B023
        result = verdict(before, ours, mirror.theirs, our_error, their_error)
        results.append((name, result))
        if result not in AGREED:
            if show:
                print(before, str(mirror.theirs.trace).strip().rpartition("\n")[2], sep="\n")
            report(f"seed {seed} {name}", result, ours, mirror.theirs, our_error, their_error, show)
        if result != "same nest" or attempt(lambda: tvm.s_tir.Schedule(mirror.theirs.mod), Exception):
            ours.restore(before, count)
            mirror.theirs, mirror.followed = earlier, len(ours.steps)
    return results, None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    modes = parser.add_subparsers(dest="mode", required=True)
    written, drawn = modes.add_parser("cases"), modes.add_parser("random")
    written.add_argument("word", nargs="?", default="")
    written.add_argument("--record", action="store_true", help="save TVM's nests for the tests")
    drawn.add_argument("first", type=int)
    drawn.add_argument("count", type=int)
    drawn.add_argument("--only", type=lambda text: text.split(","))
    for mode in (written, drawn):
        mode.add_argument("--show", action="store_true", help="print the programs")
    options = parser.parse_args()
    if options.mode == "cases":
        chosen = [case for case in cases() if re.search(options.word, case.name)]
        found = list(in_child(compare_case, [(case, options.show) for case in chosen]))
        if options.record:
            nests = {case.name: nest for case, (_, nest) in zip(chosen, found)}
            nests = json.loads(RECORD.read_text()) | nests if options.word else nests
            RECORD.write_text("{\n" + ",\n".join(json.dumps({k: v})[1:-1] for k, v in nests.items()) + "\n}\n")
    else:
        names = options.only or [name for name in rewriting_primitives() if hasattr(tvm.s_tir.Schedule, name)]
        seeds = range(options.first, options.first + options.count)
        found = in_child(compare_random, [(seed, names, options.show) for seed in seeds])
    tally = collections.Counter(result for results, _ in found for result in results)
    totals = collections.Counter()
    for name in sorted({name for name, _ in tally}):
        results = {result: count for (other, result), count in tally.items() if other == name}
        totals.update(results)
        print(f"{name:24}", ", ".join(f"{count} {result}" for result, count in sorted(results.items())))
    print(f"{'in all':24}", ", ".join(f"{count} {result}" for result, count in totals.most_common()))
    return bool(totals["only TVM accepts"] or totals["another nest"])


if __name__ == "__main__":
    sys.exit(main())
