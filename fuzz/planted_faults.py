"""Plants faults one at a time in a copy of the source, and checks that the property tests catch each.

python fuzz/planted_faults.py [NUMBER ...]
"""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Only tests on random input count, and those that suit the fault run first.
STEPS = ["tests/analysis/test_against_brute_force.py", "tests/kit/test_properties.py"]
INDICES = ["tests/ir/test_index.py"]
GATHERS = ["tests/schedule/test_gathers.py::test_random_steps_keep_the_answer"]
LOWERED = ["tests/lowering/test_random_schedules.py", "tests/kit/test_properties.py"]


def primitive(name):
    return [f"tests/kit/test_properties.py::test_each_primitive_keeps_the_answer[{name}]"]


def reducing(name):
    return [f"tests/kit/test_properties.py::test_steps_on_a_split_reduction_keep_the_answer[{name}]"]


# (what goes wrong, file, right text, wrong text, tests)
FAULTS = [
    ("a race in which the read comes first is missed", "analysis/dependences.py",
     "if (a.is_write or b.is_write) and not _apart(a, b))", "if a.is_write and not _apart(a, b))", STEPS),
    ("accesses that just touch count as apart", "analysis/dependences.py",
     "x.hi < y.lo or y.hi < x.lo", "x.hi <= y.lo or y.hi <= x.lo", STEPS),
    ("any reduction's terms may be reordered", "analysis/dependences.py",
     "return updates_commute(block) is PROVED", "return True", reducing("reorder")),
    ("a parameter may be private to a loop", "analysis/sources.py",
     "if buffer in func.params or not group or", "if not group or", STEPS),
    ("a write is taken to reach one element further", "analysis/sources.py",
     "at_least_zero(-offset + moving.hi)", "at_least_zero(-offset + moving.hi + 1)", STEPS),
    ("any init may be counted again in each partial result", "analysis/algebra.py",
     'return Unknown("its init is not the identity of its update")', "return PROVED", reducing("rfactor")),
    ("a cache starts empty under a block that reads it", "tir/schedule/caches.py",
     "covered(read, own, depth) for read in wanted", "covered(read, own, depth) for read in wanted[:0]",
     reducing("cache_write")),
    ("a layout may give two elements one slot", "tir/schedule/slots.py",
     "require(runs_once(found[0], 0),", "require(runs_once(found[0], len(found[0].loops)),",
     primitive("transform_layout")),
    ("marks are not proved again after later steps", "tir/schedule/state.py",
     "recheck_marks(before, after, keeps_marks)", "recheck_marks(before, after, True)", STEPS),
    ("the digits of an index may overlap by one", "analysis/inverse.py",
     "if spread >= abs(c):", "if spread > abs(c):", INDICES),
    ("an index stays the same though the nest changes it", "analysis/context.py",
     " if load.buffer not in stored_buffers(loop)), None)", "), None)", GATHERS),
    ("an index stays the same along the loop that it is read by", "analysis/context.py",
     "load.vars | {top.var}", "frozenset({top.var})", GATHERS),
    ("a count of 0 is worth a whole multiple of a size", "analysis/bounds.py",
     "(count - least, scale * least + rest)", "(count, scale * least + rest)", INDICES),
    ("a remainder drops a carry", "tir/ir/index.py",
     "return step, high + carry, low - carry * step", "return step, high, low - carry * step", INDICES),
    ("a min is decided too soon", "tir/ir/index.py",
     "if difference.hi <= 0:", "if difference.hi <= 1:", INDICES),
    ("a strict comparison is taken as loose", "tir/ir/index.py",
     " - int(condition.op is Op.LT)", "", INDICES),
    ("a quotient's range ignores negative dividends", "tir/ir/expr.py",
     "return min(a // c, a // d), max(b // c, b // d)", "return a // d, b // c", INDICES),
    ("a compacted temporary is one element short", "codegen/passes/compact.py",
     "    extent = _largest(used.extent, outer)\n", "    extent = _largest(used.extent, outer) - 1\n", LOWERED),
    ("a temporary moves into a loop that carries its values", "codegen/passes/compact.py",
     "    return self_contained(group, depth) is PROVED", "    return True", LOWERED),
    ("unrolling forgets where the loop starts", "codegen/passes/unroll.py",
     "(linear(stmt.start) + n).expr", "(linear(stmt.start) * 0 + n).expr", LOWERED),
    ("partial maxima start from zero", "analysis/algebra.py",
     "Op.MAX: least, ", "", LOWERED),
    ("registers may overlap", "codegen/passes/registers.py",
     "return slots if _are_apart(boxes) else None", "return slots", LOWERED),
    ("a vector tail is stored to the end of its register", "codegen/passes/vectorize.py",
     "widener.below(active - offset)", "widener.below(active - offset + 1)", LOWERED),
]  # fmt: skip


def catcher(file, right, wrong, tests):
    """The first test that fails with the fault in place, or None."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder) / "tir"
        shutil.copytree(ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "build"))
        source = (copy / file).read_text()
        if source.count(right) != 1:
            sys.exit(f"{file} no longer has this once: {right}")
        (copy / file).write_text(source.replace(right, wrong))
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", *tests]
        run = subprocess.run(
            command, cwd=copy, env=os.environ | {"PYTHONPATH": str(copy)}, capture_output=True, text=True
        )
    return next((line.split()[1] for line in run.stdout.splitlines() if line.startswith("FAILED")), None)


@functools.cache
def passes_without_faults(test):
    return subprocess.run([sys.executable, "-m", "pytest", "-q", test], cwd=ROOT, capture_output=True).returncode == 0


def main():
    numbers, missed = [int(number) for number in sys.argv[1:]] or range(1, len(FAULTS) + 1), 0
    for number in numbers:
        description, *fault = FAULTS[number - 1]
        test = catcher(*fault)
        if test and not passes_without_faults(test):
            sys.exit(f"{test} fails even without a fault")
        missed += not test
        print(f"{number}. {description}: {f'caught by {test}' if test else 'MISSED'}", flush=True)
    print(f"{len(numbers) - missed} of {len(numbers)} caught")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
