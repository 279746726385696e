import pytest
from recordings.factories import write_video

from neophobe.health.fitting import fit_health_limits
from neophobe.recordings import open_recording
from neophobe.streams.feed import Feed, Scope
from neophobe.streams.schema import StreamSchema
from neophobe.training.dataset import MemoryBudget, RunCache


def record_passes(recording):
    passes, batches = [], recording.batches
    recording.batches = lambda streams, timed: passes.append(list(streams)) or batches(streams, timed)
    return passes


def flatten_blocks(blocks):
    blocks = list(blocks)
    return (
        [(f.stream, f.time, f.fingerprint, block.segment_start) for block in blocks for f in block.frames],
        [row for block in blocks for row in block.values.tolist()],
        blocks[-1].until,
    )


@pytest.mark.parametrize("scope", [Scope(), Scope(1.0, 3.0)])
@pytest.mark.parametrize(("budget_bytes", "count"), [(10**6, 2), (100, 4)])
def test_metadata_matches_recording_without_payloads(robot_model, bad_run, scope, budget_bytes, count):
    feed = Feed(open_recording(bad_run), robot_model.schema, scope)
    expected, passes = flatten_blocks(feed.iter_blocks()), record_passes(feed.recording)
    cache = RunCache(feed, MemoryBudget(budget_bytes))
    assert flatten_blocks(cache.iter_signals()) == flatten_blocks(cache.iter_signals())
    assert flatten_blocks(cache.iter_metadata()) == expected
    assert len(passes) == count


def test_health_fitting_does_not_reread_video(tmp_path):
    path = write_video(tmp_path / "run.mp4", [*range(0, 2000, 100), *range(5000, 7000, 100)])
    feed = Feed(open_recording(path), StreamSchema({"camera": "camera"}, {}), Scope())
    passes, cache = record_passes(feed.recording), RunCache(feed, MemoryBudget())
    assert len(flatten_blocks(cache.iter_frames())[0]) == 40
    runs = [(name, cache.iter_metadata) for name in "abc"]  # a pause is normal only if it recurs
    assert fit_health_limits(feed.schema, runs, {}).max_break_s == 5.5
    assert len(passes) == 1
