"""How every call is timed."""

import statistics
import time


def milliseconds(call, seconds):
    """The lower quartile of the calls that fit in `seconds`, after a warm-up."""
    _durations(call, seconds / 3)
    return 1e3 * statistics.quantiles(_durations(call, seconds), n=4, method="inclusive")[0]


def _durations(call, seconds):
    durations, deadline = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(durations) < 3:
        call()
        durations.append(time.perf_counter() - start)
    return durations
