import math

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from recordings.factories import make_arm_messages, write_db3, write_mcap, write_ros1, write_rosbag2

from neophobe.data import Batch, Samples
from neophobe.errors import NeophobeError
from neophobe.recordings import open_recording
from neophobe.streams.feed import Condition
from neophobe.streams.intervals import clip_batches


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([0.0, 2.0, math.nan]), min_size=1, max_size=40), st.integers(1, 10))
def test_condition_selects_samples_by_the_latest_value(modes, batch_size):
    times, values = np.arange(len(modes), dtype=float), np.array(modes)[:, None]
    parts = [
        (times[first : first + batch_size], values[first : first + batch_size])
        for first in range(0, len(modes), batch_size)
    ]
    batches = [Batch(part[0][-1], samples=[Samples("table", ("mode",), *part)]) for part in parts]
    expected, start = [], None
    for time, mode in enumerate(modes):
        if not math.isnan(mode):
            start = None if mode != 2 else time if start is None else start
        expected += [] if start is None else [(start, time)]
    edges = Condition.parse("mode=2").find_numeric_edges(batches)["mode"]
    clipped = clip_batches(batches, list(zip(edges[::2], [*edges[1::2], math.inf], strict=False)))
    assert [
        (start, time) for start, batch in clipped for samples in batch.samples for time in samples.times
    ] == expected


def test_channel_matches_by_topic_or_suffix():
    channels = ["/robot/checking/data", "/arm/mode", "/base/mode"]
    for name in ("/robot/checking", "checking"):
        assert Condition.parse(f"{name}=true").match_channels(channels) == ["/robot/checking/data"]
    assert Condition.parse("arm/MODE=3").match_channels(channels) == ["/arm/mode"]


def test_ambiguous_channel_is_rejected(tmp_path):
    (tmp_path / "run.csv").write_text("time,arm/mode,base/mode\n0,1,3\n0.1,3,1\n")
    with pytest.raises(NeophobeError, match=r"run\.csv.*arm/mode, base/mode"):
        Condition.parse("mode=3").find_intervals(open_recording(tmp_path / "run.csv"))


STATES = {0.5: "idle", 1.0: "RUNNING", 1.5: "running", 2.0: "2", 2.5: "Running"}
ROWS = sorted(
    [
        *make_arm_messages(300),
        *(("/state", "std_msgs/msg/String", time, {"data": text}) for time, text in STATES.items()),
    ],
    key=lambda row: row[2],
)
TABLE = pl.DataFrame({"time": np.arange(30) / 10, "a": 1, "state": [STATES.get(n / 10) for n in range(30)]})
WRITERS = {
    "run.mcap": lambda path: write_mcap(path, ROWS),
    "run.bag": lambda path: write_ros1(path, ROWS),
    "run.db3": lambda path: write_db3(path, ROWS),
    "run": lambda path: write_rosbag2(path, ROWS, compression="MESSAGE"),
    "run.csv": TABLE.write_csv,
    "run.parquet": TABLE.cast({"state": pl.Categorical}).write_parquet,
}


@pytest.mark.parametrize("name", WRITERS)
def test_condition_accepts_text_channels(tmp_path, name):
    WRITERS[name](tmp_path / name)
    recording = open_recording(tmp_path / name)
    assert Condition.parse("state=running").find_intervals(recording) == [(1.0, 2.0), (2.5, math.inf)]
    assert Condition.parse("state=2").find_intervals(recording) == [(2.0, 2.5)]
    assert recording.warnings == []
    assert Condition.parse("state=runing").find_intervals(recording) == []
    assert "is never runing, only idle, RUNNING" in recording.warnings[0]
