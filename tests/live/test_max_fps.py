"""`check --max-fps`, with the quick camera detector of the live tests."""

import json

import numpy as np
import pytest
from joints import run_command
from live import robot
from recordings.factories import COMPRESSED, encode_image, write_mcap

import neophobe
from neophobe.data import Frame
from neophobe.engine.pipeline import FrameDownsampler, RateLimiter
from neophobe.errors import CorruptFrameError
from neophobe.support.compute import Cores

FPS = 30


def write_camera_bag(path, fault=None, seconds=8):
    """The fault lasts from 2 to 6 s."""
    rows = []
    for step in range(seconds * FPS):
        current_fault = fault if 2 * FPS <= step < 6 * FPS else None
        data = encode_image(
            robot.make_image(0 if current_fault == "frozen" else step, red=current_fault == "red")
        )
        is_damaged = current_fault == "damaged" or (current_fault == "mostly damaged" and step % 4)
        if is_damaged or (current_fault == "one damaged" and step == 2.5 * FPS):
            data = data[:60]
        if current_fault != "dead" and not (current_fault == "slow" and step % 6):
            rows.append(("/eye", COMPRESSED, step / FPS, {"format": "png", "data": data}))
    return write_mcap(path, rows)


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("capped")
    return robot.learn(write_camera_bag(directory / "good.mcap"), directory / "robot.neophobe")


@pytest.mark.parametrize("fault", ["red", "dead", "frozen", "slow", "damaged", "mostly damaged"])
def test_persistent_fault_gives_the_same_event(model_file, tmp_path, fault):
    model, bag = neophobe.load(model_file), write_camera_bag(tmp_path / "run.mcap", fault)
    (expected,) = model.check(bag).events
    for max_fps in (1, 7):
        (event,) = model.check(bag, max_fps=max_fps).events
        assert event.detector == expected.detector
        assert event.explanation.facts.get("symptom") == expected.explanation.facts.get("symptom")
        tolerance_s = 0 if fault in ("dead", "frozen", "slow") else 1 / max_fps + 0.25
        assert (event.start, event.end) == pytest.approx((expected.start, expected.end), abs=tolerance_s)


@pytest.mark.parametrize("fault", [None, "one damaged"])
@pytest.mark.parametrize(("max_fps", "scored"), [(0.25, 3), (1, 9), (10, 81), (30, 240), (100, 240)])
def test_skipped_frames_are_listed_and_are_not_silence(model_file, tmp_path, fault, max_fps, scored):
    result = neophobe.load(model_file).check(write_camera_bag(tmp_path / "run.mcap", fault), max_fps=max_fps)
    assert result.normal and result.frame_count == pytest.approx(scored, abs=1)
    gaps = [(gap.stream, gap.cause, gap.excused) for gap in result.not_judged]
    assert gaps == [("/eye", "skipped", True)] * (max_fps < FPS)


def downsample_frames(damaged, cuts):
    """Return the indices of the frames that are kept, undecodable and decoded."""
    decoded = set()

    def make_frame(step):
        def decode():
            decoded.add(step)
            if step in damaged:
                raise CorruptFrameError("damaged")
            return robot.make_image(0)

        return Frame("eye", step / FPS, decode, step, str(step))

    downsampler = FrameDownsampler(3, Cores(2))
    parts = [
        downsampler.split([make_frame(step) for step in block]) for block in np.split(np.arange(300), cuts)
    ]
    return *([int(frame.item) for part in parts for frame in part[index]] for index in (0, 1)), decoded


def test_skipped_frames_are_not_decoded():
    kept, _, decoded = downsample_frames((), [100])
    assert set(kept) == decoded and len(kept) == 31


@pytest.mark.parametrize("seed", range(10))
def test_downsampling_is_independent_of_block_boundaries(seed):
    random = np.random.default_rng(seed)
    damaged = set(random.choice(300, 10 * seed).tolist())
    assert (
        downsample_frames(damaged, np.sort(random.choice(300, 20)))[:2] == downsample_frames(damaged, [])[:2]
    )


def test_command_reports_skipped_frames_and_does_not_reuse_that_result(model_file, tmp_path):
    arguments = (
        "check",
        model_file,
        write_camera_bag(tmp_path / "run.mcap"),
        "-o",
        tmp_path / "results",
        "--video",
    )
    for extra_arguments, frames in ((["--max-fps", "5"], 41), ([], 240)):
        process_result = run_command(*arguments, *extra_arguments)
        assert process_result.exit_code == 0 and ("beyond --max-fps" in process_result.output) == bool(
            extra_arguments
        )
        assert json.loads((tmp_path / "results/run/events.json").read_text())["frames"] == frames


@pytest.mark.parametrize("max_fps", [0, -1, float("nan"), float("inf"), "5"])
def test_invalid_max_fps_is_rejected(model_file, max_fps):
    with pytest.raises(neophobe.NeophobeError, match=r"max.fps"):
        neophobe.load(model_file).check(model_file.with_name("good.mcap"), max_fps=max_fps)


def test_downsampler_tolerates_a_new_stream_from_another_thread(monkeypatch):
    downsampler, image = FrameDownsampler(3, Cores()), robot.make_image(0)
    downsampler.split([Frame.from_rgb("front", 0.0, image)])

    def split_rear_while_copying(limiter, protocol):
        monkeypatch.undo()
        assert downsampler.split([Frame.from_rgb("rear", 1.0, image)])[0]
        return limiter.__reduce_ex__(protocol)

    monkeypatch.setattr(RateLimiter, "__reduce_ex__", split_rear_while_copying, raising=False)
    assert downsampler.split([frame := Frame.from_rgb("front", 1.0, image)]) == ([frame], [])
