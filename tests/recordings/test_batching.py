import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from neophobe.data import Batch
from neophobe.recordings.batching import merge_small_batches, split_by_load
from neophobe.support.limits import MAX_BATCH_FRAMES


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 20), st.sampled_from([0, 0.1, 0.25, 2])), min_size=1))
def test_slices_cover_all_rows_and_split_no_timestamp(rows):
    times, loads = np.array(sorted(rows), float).T
    slices = list(split_by_load(times, loads))
    assert [part.start for part in slices] == [0, *(part.stop for part in slices[:-1])]
    assert slices[-1].stop == len(times)
    for part in slices:
        assert part.start == 0 or times[part.start - 1] < times[part.start]
        assert loads[part].sum() <= 1.001 or len(set(times[part])) == 1


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, MAX_BATCH_FRAMES)))
def test_merged_batches_keep_all_data_and_are_bounded(counts):
    batches = [Batch(time, [time] * count, [time]) for time, count in enumerate(counts)]
    merged = list(merge_small_batches(batches))
    assert [frame for batch in merged for frame in batch.frames] == [
        f for batch in batches for f in batch.frames
    ]
    assert [samples for batch in merged for samples in batch.samples] == list(range(len(counts)))
    for batch in merged:
        assert batch.until == batch.samples[-1]
        assert len(batch.frames) < 2 * MAX_BATCH_FRAMES and len(batch.samples) <= MAX_BATCH_FRAMES
