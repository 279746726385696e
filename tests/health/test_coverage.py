"""Data that was not scored is never reported as normal."""

import json
from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from joints import EFFORT, get_joint_model, run_command, save_joint_model, write_joint
from live import robot
from live.robot import CAMERA, JOINTS, LIDAR
from synthetic import render_scene, simulate_motion, write_images, write_table

import neophobe
from neophobe.detectors.protocol import SIGNALS, SIGNALS_ROLE, Detector, Explanation, Policy, Scores
from neophobe.health.coverage import MAX_INTERVALS, CoverageLog, ScoreGapTracker
from neophobe.live.blackbox import ClipWriter, EncodedBlock
from neophobe.recordings import open_recording
from neophobe.streams.feed import Feed, Scope


def check_table(directory, times, values, **options):
    return get_joint_model().check(write_table(directory / "run.csv", times, values), **options)


def get_unexcused_gaps(result):
    return [(gap.stream, gap.cause) for gap in result.not_judged if not gap.excused]


def get_symptoms(result):
    return [(e.stream, e.explanation.facts["symptom"]) for e in result.events if e.detector == "health"]


@pytest.fixture(scope="module")
def good_bags(tmp_path_factory):
    directory = tmp_path_factory.mktemp("good")
    return [robot.write_bag(directory / f"run{n}.mcap", 5 + n, lidar=99) for n in range(3)]


@pytest.fixture(scope="module")
def model(good_bags):
    return neophobe.learn(good_bags, method="red")


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    start=st.floats(0.5, 10),
    length=st.floats(0.3, 1.5),
    margin=st.floats(0, 2),
    corruption=st.sampled_from(["dropped", "downsampled", "frozen", "nan", "unparsable", "truncated"]),
    columns=st.sampled_from([[EFFORT], [0, 1, 2, 3]]),
    stride=st.integers(2, 60),
)
def test_large_fault_hidden_by_corruption_is_never_normal(
    tmp_path_factory, start, length, margin, corruption, columns, stride
):
    times, values = simulate_motion(9)
    values[(times >= start) & (times < start + length), EFFORT] += 50
    hidden = (times >= max(start - margin, 0.1)) & (times < min(start + length + margin, 11.9))
    first, kept = hidden.argmax(), np.ones(len(times), bool)
    if corruption in ("dropped", "downsampled"):
        kept = ~hidden | ((np.arange(len(times)) % stride == 0) & (corruption == "downsampled"))
    elif corruption != "truncated":
        values[np.ix_(hidden, columns)] = values[first - 1, columns] if corruption == "frozen" else np.nan
    path = write_table(tmp_path_factory.getbasetemp() / "corrupted.csv", times[kept], values[kept])
    if corruption == "unparsable":
        path.write_text(path.read_text().replace("nan", "#?!"))
    if corruption == "truncated":
        path.write_text("\n".join(path.read_text().splitlines()[: first + 1])[:-20])
    result = get_joint_model().check(path)
    assert not result.normal
    if not result.events:
        assert any(gap.overlaps(start, start + length) and not gap.excused for gap in result.not_judged)


def test_complete_recording_has_no_gaps(tmp_path):
    result = check_table(tmp_path, *simulate_motion(9))
    assert (result.verdict, result.normal, result.not_judged) == ("normal", True, [])


@pytest.mark.parametrize("seconds", [12, 0.9])
def test_tenth_of_rate_raises_event_at_any_length(tmp_path, seconds):
    times, values = simulate_motion(9, seconds)
    result = check_table(tmp_path, times[::10], values[::10])
    assert get_symptoms(result) == [("table", "slow")] and get_unexcused_gaps(result) == [("table", "slow")]


def test_short_gap_affects_only_its_interval(tmp_path):
    times, values = simulate_motion(9)
    values[(times > 4) & (times < 4.49)] = np.nan
    result = check_table(tmp_path, times, values)
    assert [(gap.start, gap.end) for gap in result.not_judged] == [(4.0, 4.5)]
    assert (result.compute_verdict_in((0, 3)), result.compute_verdict_in((3, 6))) == ("normal", "incomplete")


def test_excluded_interval_is_listed_and_excused(tmp_path):
    times, values = simulate_motion(9)
    values[(times > 1) & (times < 1.5)] = np.nan
    result = check_table(tmp_path, times, values, start=2, end=9)
    assert result.normal
    assert [(u.start, u.end, u.cause) for u in result.not_judged] == [
        (0, 2, "not asked"),
        (9, None, "not asked"),
    ]


def test_truncated_bag_is_incomplete(model, good_bags, tmp_path):
    content = robot.write_bag(tmp_path / "run.mcap", 7, lidar=99).read_bytes()
    (tmp_path / "run.mcap").write_bytes(content[:-100])
    result = model.check(tmp_path / "run.mcap")
    assert result.verdict == "incomplete" and ("", "lost") in get_unexcused_gaps(result)
    assert model.check(tmp_path / "run.mcap", end=2).normal


@pytest.mark.parametrize(("lidar", "symptom"), [(2, "silent"), (0, "absent")])
def test_unlearned_lidar_is_watched(model, good_bags, tmp_path, lidar, symptom):
    assert model.health_limits.watched_streams == {LIDAR: True} and model.check(good_bags[0]).normal
    result = model.check(robot.write_bag(tmp_path / "run.mcap", 5, lidar=lidar))
    assert get_symptoms(result) == [(LIDAR, symptom)] and result.events[0].start == lidar + 1


def test_only_ignore_disables_watching(good_bags, tmp_path):
    narrow_model = neophobe.learn(good_bags, streams=[JOINTS])
    assert get_symptoms(narrow_model.check(robot.write_bag(tmp_path / "dies.mcap", 5, lidar=2))) == [
        (LIDAR, "silent")
    ]
    assert narrow_model.check(robot.write_bag(tmp_path / "without.mcap", 5)).normal
    ignoring_model = neophobe.learn(good_bags, method="red", ignore=[LIDAR])
    result = ignoring_model.check(robot.write_bag(tmp_path / "run.mcap", 5, lidar=2))
    assert result.normal and [(gap.stream, gap.cause) for gap in result.not_judged] == [(LIDAR, "ignored")]


def test_stream_that_stops_in_training_is_not_watched(tmp_path):
    bags = [robot.write_bag(tmp_path / f"run{n}.mcap", 5 + n, lidar=1) for n in range(3)]
    assert neophobe.learn(bags, method="red").health_limits.watched_streams == {}


def test_watched_stream_is_optional_in_table_and_clip(model, good_bags, tmp_path):
    clip = ClipWriter(tmp_path / "clip.mcap", model.schema, robot.EPOCH)
    blocks = list(Feed(open_recording(good_bags[0]), model.schema, Scope()).iter_blocks())
    for block in blocks:  # with the frames that a slow computer would have scored
        clip.write(
            EncodedBlock.from_block(
                replace(block, frames=[f for f in block.frames if round(f.time * 10) % 5 == 0]), model.schema
            )
        )
    clip.write_event(1.0, "{}")
    clip.close()
    rows = np.concatenate([np.column_stack([block.times, block.values]) for block in blocks])
    np.savetxt(
        tmp_path / "run.csv", rows, "%.6f", ",", header=",".join(["time", *model.channels]), comments=""
    )
    signals_model = neophobe.learn(good_bags, ignore=[CAMERA])
    for result in (model.check(clip.path), signals_model.check(tmp_path / "run.csv")):
        assert result.normal and (LIDAR, "not recorded") in [(u.stream, u.cause) for u in result.not_judged]


def test_camera_at_fifth_of_rate_raises_event(model, tmp_path):
    assert get_symptoms(model.check(robot.write_bag(tmp_path / "run.mcap", 5, lidar=9, fps=2))) == [
        (CAMERA, "slow")
    ]


@pytest.mark.parametrize("stride", [3, 9])
def test_mostly_undecodable_frames_raise_event(tmp_path, stride):
    images = [render_scene(2, step, 16) for step in range(45)]
    model = neophobe.learn(write_images(tmp_path / "good", images), method="red")
    for index, file in enumerate(sorted(write_images(tmp_path / "run", images).iterdir())):
        if index % stride:
            file.write_bytes(b"not an image")
    assert get_symptoms(model.check(tmp_path / "run")) == [("camera", "undecodable")]


def test_monitor_watches_stream_after_first_heard_call(model):
    def feed_seconds(monitor, start, end, lidar):
        for step in range(start * 100, end * 100):
            readings = dict(zip(model.channels, robot.make_joint_state(step).ravel(), strict=True))
            verdict = monitor.signals(readings, step / 100)
            if step % 50 == 0:  # far fewer than the camera gives
                verdict = monitor.frame(robot.make_image(step), step / 100)
            if lidar and step % 10 == 0:
                monitor.heard("scan", step / 100)
        return verdict.ready, [event.stream for event in verdict.active if event.detector == "health"]

    monitor = model.monitor(fps=2)
    assert feed_seconds(monitor, 0, 3, lidar=False) == feed_seconds(monitor, 3, 5, lidar=True) == (True, [])
    assert feed_seconds(monitor, 5, 7, lidar=False) == (False, [LIDAR])
    with pytest.raises(neophobe.NeophobeError, match="Watched: /scan"):
        monitor.heard("/sonar", 7.0)


@dataclass(frozen=True)
class IntermittentDetector(Detector):
    kind, role = "intermittent", SIGNALS_ROLE

    active: tuple[float, float]
    stream: str = SIGNALS
    policy: Policy = Policy(0.1, 0.1)  # noqa: RUF009

    def start(self, threshold, cores):
        def score(block):
            times = block.times[(block.times >= self.active[0]) & (block.times < self.active[1])]
            return Scores(times, np.zeros(len(times)), [""] * len(times), lambda row: Explanation(""))

        return score


@pytest.mark.parametrize(
    ("active", "expected"),
    [((0, 0), (0, "unscored", False)), ((0, 5), (5, "unscored", False)), ((3, 99), (0, "warm-up", True))],
)
def test_data_without_scores_is_a_gap(tmp_path, active, expected):
    model = replace(
        get_joint_model(),
        detectors=(replace(get_joint_model().detectors[0], detector=IntermittentDetector(active)),),
    )
    result = model.check(write_joint(tmp_path / "run.csv"))
    assert [(gap.start, gap.cause, gap.excused) for gap in result.not_judged] == [expected]
    monitor = model.monitor()
    ready = [monitor.signals(row, time).ready for time, row in zip(*simulate_motion(9), strict=True)]
    assert ready[-1] == result.normal


@settings(derandomize=True, deadline=None)
@given(st.sets(st.integers(0, 99), max_size=30), st.sets(st.integers(1, 99), max_size=9))
def test_score_gaps_are_independent_of_block_split(scored, cuts):
    def track_gaps(blocks):
        tracker = ScoreGapTracker(timeout_s=4)
        gaps = [span for data in blocks for span in tracker.feed(data, data[np.isin(data, list(scored))])]
        return gaps, tracker.pending

    data = np.arange(100.0)
    assert track_gaps(np.split(data, sorted(cuts))) == track_gaps([data])


def test_coverage_log_is_bounded_and_loses_no_gap():
    coverage = CoverageLog()
    for second in range(5000):
        coverage.add("imu", second, second + 0.5, "silent")
    assert len(entries := coverage.get_entries()) == MAX_INTERVALS
    assert (entries[0].start, entries[-1].start, entries[-1].end) == (0, MAX_INTERVALS - 1, 4999.5)


def test_all_outputs_agree_on_verdict(tmp_path):
    times, values = simulate_motion(9)
    kept = (times < 4) | (times > 4.5)
    write_table(tmp_path / "logs/gap.csv", times[kept], values[kept])
    write_joint(tmp_path / "logs/whole.csv")
    result = run_command(
        "check", save_joint_model(tmp_path), tmp_path / "logs", "-o", out := tmp_path / "out"
    )
    assert (
        result.exit_code == 1
        and "gap: not fully scored" in result.output
        and "table, 3.98 to 4.52 s" in result.output
    )
    stored = json.loads((out / "gap/events.json").read_text())
    assert (stored["normal"], stored["verdict"], stored["not_judged"][0]["cause"]) == (
        False,
        "incomplete",
        "silent",
    )
    assert [line.split(",")[3] for line in (out / "summary.csv").read_text().splitlines()[1:]] == [
        "incomplete",
        "normal",
    ]
    assert ",11.98,," in (out / "summary.csv").read_text()  # a normal run has no why
    for page, verdict in (("index.html", "1 not fully scored"), ("gap/report.html", ">Incomplete<")):
        assert verdict in (text := (out / page).read_text()) and "All normal" not in text


def test_recording_with_half_its_samples_missing_is_not_normal(tmp_path):
    times, values = simulate_motion(9, 12)
    is_kept = times % 0.3 < 0.16
    assert ("table", "slow") in get_unexcused_gaps(check_table(tmp_path, times[is_kept], values[is_kept]))


@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_timestamps_in_another_unit_than_learned_are_rejected(tmp_path, factor):
    times, values = simulate_motion(9, 12)
    with pytest.raises(neophobe.NeophobeError, match=r"in the good runs.*--time-unit"):
        check_table(tmp_path, times * factor, values, reading=neophobe.ReadOptions(time_unit="s"))


def test_gap_that_ends_at_time_zero_is_extended():
    coverage = CoverageLog()
    coverage.add("imu", -1.0, 0.0, "silent")
    coverage.add("imu", -1.0, 5.0, "silent")
    assert [(gap.start, gap.end) for gap in coverage.get_entries()] == [(-1.0, 5.0)]
