import numpy as np
import pytest
from recordings.factories import COMPRESSED, JOINT_STATE, make_arm_messages, write_mcap, write_video

from neophobe.recordings import open_recording
from neophobe.survey import survey


def test_survey_measures_rates_gaps_and_channels(tmp_path, monkeypatch):
    monkeypatch.setattr("neophobe.recordings.bags.reader._MERGE_BYTES", 10_000)
    rows = [row for row in make_arm_messages(1001) if not (2 < row[2] < 3 or 6 < row[2] < 6.5)]
    rows += [("/camera", COMPRESSED, i / 2, {"data": b"never decoded"}) for i in range(11)]
    rows += [("/note", "std_msgs/msg/String", 1, {}), ("/dead", JOINT_STATE, 1, {"effort": [np.nan]})]
    recording = open_recording(write_mcap(tmp_path / "run.mcap", rows))
    result = survey(recording)
    joints, camera = result.streams["/joint_states"], result.streams["/camera"]
    assert (result.name, result.duration) == ("run", 10)
    assert (joints.count, joints.gap_count, joints.longest_gap, joints.rate) == (
        853,
        2,
        1,
        pytest.approx(85.2),
    )
    assert (camera.count, camera.rate, camera.gap_count) == (11, 2, 0)
    knee = joints.statistics["/joint_states/knee/effort"]
    assert (knee.minimum, knee.maximum, knee.increase_count, knee.decrease_count, knee.is_integer) == (
        -1000,
        0,
        0,
        852,
        True,
    )
    assert (result.streams["/note"].count, result.streams["/dead"].channels) == (0, ())


def test_survey_does_not_decode_video(tmp_path, monkeypatch):
    monkeypatch.delattr("neophobe.recordings.video._decode_packets")
    camera = survey(open_recording(write_video(tmp_path / "a.mp4", range(0, 3000, 100)))).streams["camera"]
    assert (camera.count, camera.rate) == (30, pytest.approx(10))
