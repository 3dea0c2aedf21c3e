"""Random schedules of kernels with rows long enough for whole vectors, tiles and borders, on several targets.

Those that are not compiled are interpreted after each lowering pass.
"""

import numpy as np
from campaign import run
from support.lowering_cases import assert_every_pass_is_right, random_case, results

import tir


def trial(seed, compiled, tally, show):
    func, sch, target, arrays = random_case(seed)
    tally[target.name] += 1
    if show:
        print(target, sch.trace, sch.func, tir.lower(sch, target), sep="\n")
    if compiled:
        expected = results(func, arrays)
        tir.build(sch, target=target if target.runs_on(tir.Target.host()) else tir.Target("x86-64-v2"))(*arrays)
        np.testing.assert_equal(arrays, expected)
    else:
        assert_every_pass_is_right(sch, target, arrays)


if __name__ == "__main__":
    run(__doc__, trial)
