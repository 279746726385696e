"""The range detector, on a simulated robot that drives circles in a room."""

import io
import json
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from recordings.factories import write_mcap
from review_setup import check_and_review, get_event_at, save_all_lessons

import neophobe
from neophobe.detectors.range import detector as range_detector
from neophobe.detectors.range.alignment import align_scan
from neophobe.modalities.range import ScanGeometry

SCAN, CLOUD = "sensor_msgs/msg/LaserScan", "sensor_msgs/msg/PointCloud2"
GEOMETRY = ScanGeometry(-np.pi, np.pi * 179 / 180)


def cast_rays(position, heading, beam_count=360, obstacle=None):
    """Return ranges to the walls of a 10 m by 6 m room, and to a pillar of radius 0.25 m at `obstacle`."""
    directions = np.exp(1j * (heading + np.linspace(-np.pi, np.pi, beam_count, endpoint=False) + 1e-9))
    ranges = np.minimum(
        (np.sign(directions.real) * 5 - position.real) / directions.real,
        (np.sign(directions.imag) * 3 - position.imag) / directions.imag,
    )
    if obstacle is not None:
        offsets = (obstacle - position) / directions
        is_hit = (abs(offsets.imag) < 0.25) & (offsets.real > 0)
        ranges[is_hit] = offsets.real[is_hit] - np.sqrt(0.25**2 - offsets.imag[is_hit] ** 2)
    return ranges


def simulate_scan(random, time, fault=None, beam_count=360):
    angle = time * np.pi / 5
    obstacle = 0j if fault == "obstacle" else None  # 90° to the left, 1.25 m away
    ranges = cast_rays(1.5 * np.exp(1j * angle), angle + np.pi / 2, beam_count, obstacle)
    ranges = random.normal(ranges, 0.01) * (random.random(beam_count) > 0.02)
    if fault in (replacements := {"zeros": (360, 0), "blind": (60, np.nan), "blocked": (60, 0.15)}):
        ranges[np.arange(replacements[fault][0]) - 20] = replacements[fault][1]  # across the seam at 180°
    increment = 2 * np.pi / beam_count
    return {
        "angle_min": -np.pi,
        "angle_increment": increment,
        "range_min": 0.1,
        "range_max": 12.0,
        "ranges": ranges,
    }


def write_run(path, seed, fault=None, topics=("/scan",), beam_counts=(360,), extra_rows=()):
    """Write half a lap: 5 s at 10 Hz. `fault` affects the last topic from 2 to 4 s."""
    random, rows = np.random.default_rng(seed), list(extra_rows)
    phase = random.uniform(0, 0.1)
    for step in range(50):
        for topic in topics:
            active_fault = fault if 20 <= step < 40 and topic == topics[-1] else None
            fields = simulate_scan(random, step / 10 + phase, active_fault, random.choice(beam_counts))
            rows.append((topic, SCAN, step / 10, fields))
    return write_mcap(path, rows)


def get_range_events(model, path):
    return [event for event in model.check(path).events if event.detector == "range"]


def test_audit_of_many_recordings_needs_no_signals_or_camera(tmp_path):
    paths = [
        write_run(tmp_path / f"{seed}.mcap", seed, "blocked" if seed == 4 else None) for seed in range(10)
    ]
    worst = neophobe.audit(paths).recordings[0]
    assert (worst.recording, worst.verdict) == ("4", "outlier")
    with pytest.raises(neophobe.NeophobeError, match="--episodes needs numeric streams or a camera"):
        neophobe.learn(paths[:2], episodes=True)


@pytest.fixture(scope="module")
def training_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("good")
    return [write_run(directory / f"{seed}.mcap", seed) for seed in range(4)]


@pytest.fixture(scope="module")
def model(training_paths):
    return neophobe.learn(training_paths)


def test_alignment_tolerates_a_pose_error_but_not_an_object():
    reference = cast_rays(0j, 0.0)[None].astype("f4")
    moved, with_object = (
        cast_rays(0.2 + 0.1j, 0.1, obstacle=obstacle).astype("f4") for obstacle in (None, 2 + 0j)
    )
    assert align_scan(moved, reference, GEOMETRY).intrusion.max() < 2
    intrusion = align_scan(with_object, reference, GEOMETRY).intrusion
    assert np.array_equal(intrusion > 5, with_object < moved)


def test_normal_run_has_no_event_even_with_varying_beam_counts(model, tmp_path):
    assert model.check(write_run(tmp_path / "run.mcap", 9, beam_counts=(350, 360, 720))).normal


@pytest.mark.parametrize(
    ("fault", "cause", "bearing", "distance"),
    [
        ("obstacle", "object in free space", 90, 1.3),
        ("blind", "no return", -170, None),
        ("blocked", "object in free space", -170, 0.15),
    ],
)
def test_fault_is_explained_by_bearing_and_distance(model, tmp_path, fault, cause, bearing, distance):
    (event,) = get_range_events(model, write_run(tmp_path / "run.mcap", 9, fault))
    assert (event.start, event.end) == pytest.approx((2, 4), abs=0.6)
    facts = event.explanation.facts
    assert facts["cause"] == cause
    assert facts["bearing"] == pytest.approx(bearing, abs=10)
    assert facts["distance"] == pytest.approx(distance, abs=0.1)
    drawing = np.asarray(Image.open(io.BytesIO(event.explanation.pictures["frame"]))).astype(int)[70:]
    assert (drawing[..., 0] - drawing[..., 2] > 120).sum() > 20  # red marks, below the legend


def test_each_scanner_has_its_own_detector(tmp_path):
    topics = "/front/scan", "/rear/scan"
    model = neophobe.learn([write_run(tmp_path / f"{seed}.mcap", seed, topics=topics) for seed in range(3)])
    (event,) = get_range_events(model, write_run(tmp_path / "run.mcap", 9, "zeros", topics))
    assert (event.stream, event.explanation.facts["cause"]) == ("/rear/scan", "no return")


def test_fault_in_a_training_run_is_not_learned(training_paths, tmp_path):
    model = neophobe.learn([*training_paths, write_run(tmp_path / "flawed.mcap", 5, "blocked")])
    assert any("flawed" in warning for warning in model.origin.warnings)
    assert get_range_events(model, write_run(tmp_path / "run.mcap", 9, "blocked"))


def test_reference_count_is_bounded(training_paths, monkeypatch):
    monkeypatch.setattr(range_detector, "MAX_REFERENCE_CELLS", 60 * 256)
    assert 30 <= len(neophobe.learn(training_paths).detectors[0].detector.references.ranges) <= 60


def test_lessons_silence_or_name_an_object_and_can_be_undone(model, tmp_path):
    lesson, repeat = (write_run(tmp_path / f"{seed}.mcap", seed, "obstacle") for seed in (8, 9))
    blocked = write_run(tmp_path / "blocked.mcap", 9, "blocked")
    accepting = model.teach(lesson, normal=True, start=2, end=4)
    assert not get_range_events(accepting, repeat) and get_range_events(accepting, blocked)
    assert get_range_events(accepting.undo(), repeat)
    model.teach(lesson, hazard="pillar", start=2, end=4).save(tmp_path / "model")
    naming = neophobe.load(tmp_path / "model")
    names = [
        e.explanation.facts.get("hazard") for p in (repeat, blocked) for e in get_range_events(naming, p)
    ]
    assert names == ["pillar", None]
    with pytest.raises(neophobe.NeophobeError, match="nothing in this lesson"):
        model.teach(lesson, hazard="nothing", start=0, end=1)


@pytest.mark.parametrize(
    "convert", [lambda fields: fields["ranges"], lambda fields: SimpleNamespace(**fields)]
)
def test_monitor_takes_an_array_or_a_message(model, convert):
    monitor, random = model.monitor(), np.random.default_rng(9)
    scans = [simulate_scan(random, step / 10, "obstacle" if step >= 10 else None) for step in range(20)]
    alarms = [monitor.frame(convert(scan), step / 10).alarm for step, scan in enumerate(scans)]
    assert not any(alarms[:10]) and alarms[-1]


def test_monitor_watches_a_scanner_that_is_only_reported_as_received(model):
    monitor = model.monitor()
    for step in range(40):
        monitor.heard("/scan", step / 10)
        verdict = monitor.tick(step / 10)
    assert not verdict.alarm and not verdict.ready
    assert [event.explanation.facts["symptom"] for event in monitor.tick(8.0).active] == ["silent"]


def test_unscored_sensors_are_named_in_the_verdict_and_the_report(model, command, tmp_path):
    topics = [f"/extra{index}/ranges" for index in range(6)]
    path = write_run(
        tmp_path / "run.mcap", 9, topics=["/scan", *topics], extra_rows=[("/points", CLOUD, 0, {})]
    )
    model.save(tmp_path / "model")
    printed = command("check", tmp_path / "model", path, "-o", tmp_path / "out").stdout
    for text in printed, (tmp_path / "out/run/report.html").read_text("utf-8"):
        assert all(topic in text for topic in topics) and "/points: 3D point clouds are not supported" in text
    gaps = json.loads((tmp_path / "out/run/events.json").read_text())["not_judged"]
    assert [gap["cause"] for gap in gaps] == ["sensor"] * 6 + ["point cloud"]


def write_depth_images(directory, seed, has_object=False):
    """Write 20 images of a sloping table, without holes. The last 10 may show an object, top right."""
    directory.mkdir()
    for step in range(20):
        depth = np.random.default_rng([seed, step]).normal(np.linspace(900, 600, 60)[:, None], 3, (60, 80))
        depth[2:16, 60:76] -= 300 * (has_object and step >= 10)
        Image.fromarray(depth.astype(np.uint16)).save(directory / f"{step}.png")
    return directory


def test_depth_directory_yields_an_event_with_a_heat_map(tmp_path):
    model = neophobe.learn(write_depth_images(tmp_path / "depth", 0))
    assert model.check(write_depth_images(tmp_path / "normal", 1)).normal  # the model decides the modality
    (event,) = model.check(write_depth_images(tmp_path / "faulty", 2, has_object=True)).events
    assert "top right" in event.explanation.text
    assert event.explanation.facts["distance"] == pytest.approx(0.56, abs=0.05)
    heat = event.explanation.heat
    assert heat[5, 41] > 1 > heat[18:].max()
    mask = np.zeros((60, 80), bool)
    mask[:20, 55:] = True
    assert neophobe.learn(tmp_path / "depth", masks={"depth": mask}).check(tmp_path / "faulty").normal


def test_review_turns_a_harmless_event_into_a_lesson(model, tmp_path):
    path = write_run(tmp_path / "run.mcap", 9, "obstacle")
    model.save(tmp_path / "model")
    reviewer = check_and_review(tmp_path / "model", path, tmp_path / "out")
    reviewer.set_verdict([get_event_at(reviewer, 2)], "harmless")
    assert save_all_lessons(reviewer) == 1
    assert not get_range_events(neophobe.load(tmp_path / "model"), path)


def test_audit_finds_and_explains_the_run_with_a_blind_sector(training_paths, tmp_path):
    audit = neophobe.audit([*training_paths, write_run(tmp_path / "flawed.mcap", 5, "blind")])
    assert [entry.recording for entry in audit.odd] == ["flawed"] and "no return" in audit.odd[0].why
