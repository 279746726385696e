import base64
import json
from pathlib import Path

import av
import numpy as np
import polars as pl
import pytest
from joints import (
    EFFORT,
    get_joint_model,
    read_output_files,
    run_command,
    save_joint_model,
    start_command,
    wait_until,
    write_joint,
)
from mcap.reader import make_reader

from neophobe import learn
from neophobe.engine.batch import CheckOptions
from neophobe.imaging.stills import decode_image
from neophobe.results.directory import check_into_directory, read_summary


@pytest.fixture(scope="module")
def result_with_extras(robot_model, bad_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("results") / "bad"
    return directory, check_into_directory(
        directory, robot_model, bad_run, CheckOptions(), extras=("video", "mcap")
    )


def test_video_has_frame_times_and_alarm_state(result_with_extras):
    directory, _ = result_with_extras
    scores = pl.read_csv(directory / "scores.csv").filter(detector="hazard")
    with av.open(directory / "video.mp4") as video:
        frames = [(frame.time, frame.to_ndarray(format="rgb24")) for frame in video.decode(video=0)]
    assert [time for time, _ in frames] == pytest.approx(scores["time"].to_list(), abs=0.002)
    bars = np.array([rgb[-36, 86] for _, rgb in frames], int)  # the start of the hazard's bar
    assert (bars[:, 0] > bars[:, 1]).tolist() == scores["alarm"].cast(bool).to_list()
    assert scores["alarm"].sum()


def test_mcap_uses_recording_clock(result_with_extras, bad_run):
    directory, result = result_with_extras
    with bad_run.open("rb") as file:
        start_ns = make_reader(file).get_summary().statistics.message_start_time
    with (directory / "neophobe.mcap").open("rb") as file:
        messages = [
            (message_schema.name, channel.topic, message.log_time, json.loads(message.data))
            for message_schema, channel, message in make_reader(file).iter_messages()
        ]
    scores = pl.read_csv(directory / "scores.csv").filter(detector="signals")
    signals = [
        (time, fields["score"]) for _, topic, time, fields in messages if topic == "/neophobe/signals/score"
    ]
    assert [(time - start_ns) / 1e9 for time, _ in signals] == pytest.approx(
        scores["time"].to_list(), abs=1e-5
    )
    assert [score for _, score in signals] == pytest.approx(scores["score"].to_list(), abs=1e-5)
    assert sum(schema == "foxglove.Log" for schema, *_ in messages) == 2 * len(result.events) > 0
    maps = [fields for schema, *_, fields in messages if schema == "foxglove.CompressedImage"]
    assert len(maps) == result.frames
    assert decode_image(base64.b64decode(maps[0]["data"])).ndim == 3


def test_new_result_removes_old_outputs_and_keeps_user_files(tmp_path):
    table, directory = write_joint(tmp_path / "run.csv"), tmp_path / "out"
    check_into_directory(directory, get_joint_model(), table, CheckOptions(), extras=("report", "mcap"))
    (directory / "notes.txt").write_text("mine")
    check_into_directory(directory, get_joint_model(), table, CheckOptions(), extras=())
    assert set(read_output_files(directory)) == {"events.json", "scores.csv", "notes.txt"}


def test_fingerprint_depends_on_content_not_path(tmp_path):
    def compute_fingerprint(table):
        check_into_directory(tmp_path / "out", get_joint_model(), table, CheckOptions(), extras=())
        return read_summary(tmp_path / "out").fingerprint

    original = compute_fingerprint(table := write_joint(tmp_path / "run.csv"))
    assert original == compute_fingerprint(table.rename(tmp_path / "moved.csv"))
    assert original != compute_fingerprint(write_joint(table, faults=[(4, 5, EFFORT, 2.0)]))
    assert read_summary(Path(__file__).parents[1] / "fixtures/format1/results/pump").fingerprint is None


@pytest.fixture
def stale_result(tmp_path):
    """The arguments, directory and files of a finished check whose recording has since grown."""
    table = write_joint(tmp_path / "run.csv")
    arguments = ("check", save_joint_model(tmp_path), table, "-o", tmp_path / "out")
    assert run_command(*arguments).exit_code == 0
    write_joint(table, faults=[(4, 5, EFFORT, 2.0)], seconds=600)
    return arguments, tmp_path / "out", read_output_files(tmp_path / "out")


def test_killed_check_keeps_old_result_and_next_check_removes_staging(stale_result):
    arguments, output, before = stale_result
    with start_command(*arguments) as process:
        wait_until(lambda: list(output.glob(".partial-*/scores.csv")))
        process.kill()
    assert {name: file for name, file in read_output_files(output).items() if name[0] != "."} == before
    assert run_command(*arguments).exit_code == 1
    assert {path.name for path in output.iterdir()} == {".lock", "run"}


@pytest.mark.parametrize("moved_count", range(4))
def test_interrupted_publish_leaves_no_complete_result(stale_result, monkeypatch, moved_count):
    arguments, output, _ = stale_result
    write_joint(arguments[2], faults=[(4, 5, EFFORT, 2.0)])
    moves, move = [], type(output).replace

    def replace_until_limit(*paths):
        if len(moves) == moved_count:
            raise SystemExit(9)
        moves.append(move(*paths))

    with monkeypatch.context() as patch:
        patch.setattr(type(output), "replace", replace_until_limit)
        assert run_command(*arguments).exit_code == 9
    assert read_summary(output / "run") is None
    assert run_command(*arguments).exit_code == 1


def test_scores_csv_matches_api_table_with_special_characters(tmp_path):
    name = '=50% "volts", raw'
    runs = [pl.read_csv(write_joint(tmp_path / f"{n}.csv", n)).rename({"volts": name}) for n in range(3)]
    runs[2].with_columns(pl.col(name) + 1).write_csv(table := tmp_path / "run.csv")
    model = learn(runs[:2])
    check_into_directory(tmp_path / "out", model, table, CheckOptions(), extras=())
    written, scores = pl.read_csv(tmp_path / "out/scores.csv"), model.check(table).scores
    assert written.columns == scores.columns and name in scores["detail"]
    assert written["detail"].to_list() == scores["detail"].replace(name, f"'{name}").to_list()
    for column in ("time", "score", "alarm"):
        assert written[column].to_list() == pytest.approx(scores[column].to_list(), abs=1e-6)
