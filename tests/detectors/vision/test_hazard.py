import re
from dataclasses import replace

import numpy as np
import pytest
from detectors.vision.synthetic_frames import render_view, write_frames
from PIL import Image, ImageDraw, ImageFilter

import neophobe
from neophobe.detectors.vision import hazard_training


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return neophobe.learn(
        write_frames(tmp_path_factory.mktemp("hazard") / "good", map(render_view, range(60)))
    )


def score_image(model, image):
    return model.monitor().frame(image, 0.0)


def render_run(first_index, frame_count, dark_frames=()):
    images = np.array([render_view(first_index + index) for index in range(frame_count)])
    noise = np.random.default_rng(first_index).integers(0, 4, images.shape, np.uint8)
    for index in dark_frames:
        images[index] = images[index] // 40 + noise[index]
    return images


def test_obstacle_gets_a_bounding_box_and_normal_frame_no_alarm(model):
    assert not score_image(model, render_view(100.5)).alarm
    (event,) = score_image(model, render_view(0, obstacle=1.5)).events
    left, top, right, bottom = event.explanation.facts["box"]
    assert 0.4 < left < 0.6 < right < 0.85  # the crate is at x 0.52 to 0.70 and y 0.76 to 1
    assert 0.6 < top < 0.85 < bottom
    assert event.explanation.facts["nearest"]["recording"] == "good"


@pytest.mark.parametrize(
    ("degrade", "expected_pattern"),
    [
        (lambda rgb: rgb * 0, "dark"),
        (lambda rgb: rgb // 16, "dark"),
        (lambda rgb: rgb * 0 + 255, "blinded|hazy"),
        (lambda rgb: rgb // 3 + 150, "hazy"),
        (lambda rgb: np.asarray(Image.fromarray(rgb).filter(ImageFilter.GaussianBlur(6))), "blurred"),
    ],
)
def test_degraded_image_raises_an_alarm_that_names_the_fault(model, degrade, expected_pattern):
    (event,) = score_image(model, degrade(render_view(3))).events
    assert re.search(expected_pattern, event.explanation.text)


@pytest.mark.parametrize(("recording_count", "has_margin"), [(1, True), (2, False)])
def test_single_recording_gets_a_higher_threshold(monkeypatch, recording_count, has_margin):
    monkeypatch.setattr(hazard_training, "PERTURBATION_MARGIN", 0.0)
    runs = list(np.split(np.array([render_view(3 * index) for index in range(16)]), recording_count))
    model = neophobe.learn(runs)
    monkeypatch.setattr(hazard_training, "SAME_RUN_MARGIN", 1.0)
    baseline = neophobe.learn(runs)
    ratio = model.compute_threshold(model.detectors[0]) / baseline.compute_threshold(baseline.detectors[0])
    assert ratio == pytest.approx(1.15 if has_margin else 1)
    assert ("one recording" in " ".join(model.origin.warnings)) == has_margin


def test_dark_start_of_every_run_sets_a_grace_period_that_longer_darkness_exceeds():
    model = neophobe.learn([render_run(10 * run, 10, dark_frames=[0, 1]) for run in range(3)])
    assert not model.check(render_run(4, 8, dark_frames=[0, 1])).events
    (event,) = model.check(render_run(4, 14, dark_frames=range(3, 14))).events
    assert "dark" in event.explanation.text and event.start < 1


def test_dark_training_run_is_reported_and_not_learned():
    model = neophobe.learn([render_run(0, 10), render_run(10, 10, dark_frames=range(10)), render_run(20, 10)])
    assert f"all of {model.origin.recordings[1][0]}" in " ".join(model.origin.warnings)
    assert "dark" in score_image(model, render_run(5, 1, dark_frames=[0])[0]).events[0].explanation.text


def test_normal_frame_at_another_resolution_raises_no_alarm(model):
    enlarged = Image.fromarray(render_view(20)).resize((960, 720), Image.Resampling.BICUBIC)
    assert not score_image(model, np.asarray(enlarged)).alarm


def test_masked_pixels_do_not_affect_the_score(tmp_path):
    mask = np.zeros((240, 320), np.uint8)
    mask[150:, 140:260] = 255
    Image.fromarray(mask).save(tmp_path / "mask.png")
    recording = write_frames(tmp_path / "good", map(render_view, range(16)))
    neophobe.learn(recording, masks={"": tmp_path / "mask.png"}).save(tmp_path / "model")
    model, obstacle = neophobe.load(tmp_path / "model"), render_view(0, obstacle=1.5)
    assert score_image(model, obstacle).scores == pytest.approx(score_image(model, render_view(0)).scores)
    assert score_image(model, obstacle[::-1]).alarm


@pytest.mark.extended
def test_hazard_in_the_training_data_is_reported_and_not_learned(tmp_path):
    images = [render_view(index, obstacle=1.5 if index in (40, 41) else None) for index in range(90)]
    model = neophobe.learn(write_frames(tmp_path / "mostly good", images))
    start, end = map(
        float, re.search(r"mostly good from (\S+) to (\S+) s", model.origin.warnings[0]).groups()
    )
    assert 3.8 <= start <= 4.0 and 4.1 <= end <= 4.3
    assert score_image(model, images[40]).alarm


@pytest.mark.extended
def test_fixed_camera_tolerates_a_shift_and_dimming_but_detects_an_obstacle(tmp_path):
    rng = np.random.default_rng(0)

    def capture(scene, shift=0, gain=1.0):
        crop = scene[8:-8, 8 + shift : -8 + shift] * gain
        return np.clip(crop + rng.normal(0, 2, crop.shape), 0, 255).astype(np.uint8)

    model = neophobe.learn(write_frames(tmp_path / "cell", [capture(render_view(0)) for _ in range(20)]))
    assert not score_image(model, capture(render_view(0), shift=3)).alarm
    assert not score_image(model, capture(render_view(0), gain=0.85)).alarm
    assert score_image(model, capture(render_view(0, obstacle=2.5))).alarm


@pytest.mark.extended
def test_long_runs_are_subsampled_for_training_but_not_for_calibration(tmp_path, monkeypatch):
    monkeypatch.setattr(hazard_training, "MAX_TRAINING_FRAMES", 12)
    (calibrated,) = neophobe.learn(write_frames(tmp_path / "long", map(render_view, range(60)))).detectors
    assert len(calibrated.detector.gallery) <= 13
    assert calibrated.calibration.hours * 3600 == pytest.approx(5.8)


def test_entirely_new_view_can_be_taught_as_normal_and_undone(model, tmp_path):
    recording = write_frames(tmp_path / "tiles", [render_view(index, "tiles") for index in range(12)])
    taught, image = model.teach(recording, normal=True), render_view(14.5, "tiles")
    assert (score_image(model, image).alarm, score_image(taught, image).alarm) == (True, False)
    assert score_image(taught, render_view(0, obstacle=1.5)).alarm
    assert score_image(taught.undo(), image).scores == score_image(model, image).scores


def test_missed_hazard_is_detected_and_named_after_a_lesson(model, tmp_path):
    insensitive = model.with_budget(1e-90)
    images = [render_view(index, obstacle=1.5 + index / 10) for index in range(6)]
    taught = insensitive.teach(write_frames(tmp_path / "crate", images), hazard="crate")
    image = render_view(30, obstacle=1.75)
    assert not score_image(insensitive, image).alarm
    assert score_image(taught, image).events[0].explanation.text.startswith("crate")
    assert not score_image(taught, render_view(30)).alarm


@pytest.mark.extended
def test_lesson_with_a_box_applies_only_to_the_boxed_object(model, tmp_path):
    def draw_ball(rgb):
        image = Image.fromarray(rgb)
        ImageDraw.Draw(image).ellipse((30, 60, 90, 120), (40, 200, 230))
        return np.asarray(image)

    images = [draw_ball(render_view(index, obstacle=1.5 + index / 20)) for index in range(6)]
    recording, box = write_frames(tmp_path / "both", images), (0.05, 0.2, 0.35, 0.55)
    ball, crate = draw_ball(render_view(3)), render_view(3, obstacle=1.65)
    assert score_image(model, ball).alarm
    harmless = model.teach(recording, normal=True, box=box, at=0.2)
    assert (score_image(harmless, ball).alarm, score_image(harmless, crate).alarm) == (False, True)
    named = model.teach(recording, hazard="ball", box=box)
    names = [score_image(named, image).events[0].explanation.facts.get("hazard") for image in (ball, crate)]
    assert names == ["ball", None]


@pytest.mark.extended
@pytest.mark.parametrize(
    ("focus", "message"),
    [
        ({"box": (10, 20, 90, 120)}, "fractions of the frame"),
        ({"box": (0.5, 0.2, 0.4, 0.6)}, "fractions of the frame"),
        ({"box": (0.1, 0.2, 0.4)}, "fractions of the frame"),
        ({"at": 5.0}, "within the lesson"),
    ],
)
def test_invalid_box_or_time_of_a_lesson_is_rejected(model, tmp_path, focus, message):
    with pytest.raises(neophobe.NeophobeError, match=message):
        model.teach(write_frames(tmp_path / "short", map(render_view, range(2))), normal=True, **focus)


@pytest.mark.extended
def test_head_alone_detects_a_wire_that_can_be_taught_as_normal(tmp_path):
    def render_wire(index):
        image = Image.fromarray(render_view(index))
        ImageDraw.Draw(image).line([(90, 0), (100, 60), (96, 110)], (190, 190, 180), 1)
        return np.asarray(image)

    neophobe.learn(write_frames(tmp_path / "good", map(render_view, range(100)))).save(tmp_path / "model")
    model = neophobe.load(tmp_path / "model")
    (calibrated,) = model.detectors
    normalizer = calibrated.detector.normalizer  # huge scales disable the distance heat map
    normalizer = replace(normalizer, broad_scale=1e9, contrast_scales=normalizer.contrast_scales + 1e9)
    head_only = replace(calibrated.detector, normalizer=normalizer)
    model = replace(model, detectors=(replace(calibrated, detector=head_only),))
    taught = model.teach(write_frames(tmp_path / "wire", map(render_wire, range(110, 118))), normal=True)
    for index in np.arange(120.5, 124):
        assert score_image(model, render_wire(index)).alarm
        assert not score_image(model, render_view(index)).alarm
        assert not score_image(taught, render_wire(index)).alarm
