"""How often streams get their updates, on a simulated clock."""

from itertools import pairwise
from unittest.mock import Mock

import pytest

from remask.engine.reporter import CPU_PACE, GPU_PACE, Reporter

SECONDS = 4


@pytest.mark.parametrize("pace", [CPU_PACE, GPU_PACE])
@pytest.mark.parametrize("streams", [1, 3, 32])
@pytest.mark.parametrize("step", [0.001, 0.03, 0.2])
def test_fast_steps_share_an_update_and_no_stream_waits_long(pace, streams, step):
    reporter, clock = Reporter(pace), [0.0]
    times = [[] for _ in range(streams)]
    sequences = [Mock(ended=False, request=Mock(diffusing=False)) for _ in times]
    for sequence, own in zip(sequences, times, strict=True):
        sequence.report = lambda own=own: own.append(clock[0])
    batch = [(sequence, None, False) for sequence in sequences]
    while clock[0] < SECONDS:
        reporter.before_pass(batch, clock[0], step)
        reporter.flush_if_due()
        clock[0] += step
        reporter.after_pass(batch)

    interval = max(pace.interval(streams), step)
    for own in times:
        assert SECONDS / (interval + step) - 2 <= len(own) <= 2 * SECONDS / interval
        assert max(b - a for a, b in pairwise(own)) <= interval + step + 1e-9
