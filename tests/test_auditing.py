"""`audit`, on simulated runs."""

import csv
import json

import numpy as np
import polars as pl
import pytest
from browser import launch_chromium, open_page
from episode_task import write_episodes
from joints import run_command
from recordings import test_lerobot
from training.test_flawed_runs import add_offset, simulate_arm

import neophobe

FAILED_NAMES = {f"episode_{index}" for index in range(20, 25)}


def read_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_flagged_recordings_come_first_with_their_causes(command, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    runs = {f"day{seed}": simulate_arm(seed) for seed in range(7)}
    runs["<b>pushed"] = add_offset(simulate_arm(10), "elbow/effort", 3)
    runs["dead"] = simulate_arm(11).with_columns(pl.when(pl.col("time") < 6).then("base/effort"))
    runs["day6 again"] = runs["day6"]
    for name, run in runs.items():
        run.write_parquet(logs / f"{name}.parquet")
    (logs / "flight.BIN").write_bytes(bytes(range(256)))
    for _ in range(2):  # the second audit must skip the first one's output files
        result = command("audit", logs, "-o", logs / "audit")
        assert result.returncode == 1, result.stderr
    first, second, third, *rest = read_rows(logs / "audit/audit.csv")
    assert list(first) == ["recording", "verdict", "score", "why", "path"]
    assert (first["recording"], first["verdict"]) == ("<b>pushed", "outlier") and float(first["score"]) > 1
    assert first["why"].startswith("elbow/effort is") and "from 8." in first["why"]
    assert (second["recording"], second["verdict"]) == ("dead", "unhealthy")
    assert (third["recording"], third["verdict"]) == ("flight.BIN", "incomplete")
    assert [row["verdict"] for row in rest] == ["normal"] * 8
    assert sum(row["why"].startswith("a copy of day6") for row in rest) == 1
    page = (logs / "audit/audit.html").read_text()
    assert "&lt;b&gt;pushed" in page and "<b>pushed" not in page and page.count("<article") == 2


@pytest.fixture(scope="module")
def audit_directory(tmp_path_factory):
    """An audit of 20 good episodes, one that never starts, and four that stall in the same way."""
    directory = tmp_path_factory.mktemp("episodes")
    write_episodes(directory / "runs", range(20), "episode_")
    write_episodes(directory / "runs", [20], "episode_", failure="idle")
    write_episodes(directory / "runs", range(21, 25), "episode_", failure="stalled", hold_s=1)
    assert run_command("audit", directory / "runs", "-o", directory / "audit").exit_code == 1
    return directory / "audit"


def test_episode_is_an_outlier_exactly_from_score_one_and_has_a_plot(audit_directory):
    rows = read_rows(audit_directory / "audit.csv")
    assert all((row["verdict"] == "outlier") == (float(row["score"]) >= 1) for row in rows)
    outliers = {row["recording"] for row in rows if row["verdict"] == "outlier"}
    assert outliers == FAILED_NAMES
    sections = (audit_directory / "audit.html").read_text().split('<section id="recording-')[1:]
    assert sum('class="band"' in section for section in sections) == 5


def test_idle_time_separates_a_still_episode_from_good_ones(audit_directory):
    entries = neophobe.audit(audit_directory.with_name("runs")).recordings
    fractions = {entry.recording: entry.idle_seconds / entry.seconds for entry in entries}
    assert fractions["episode_20"] > 0.9 and fractions["episode_21"] > 0.6 and fractions["episode_0"] < 0.2


def test_audit_selects_the_episodes_to_keep_and_to_learn(audit_directory):
    keep = json.loads((audit_directory / "episodes_to_keep.json").read_text())
    assert keep == {"episodes_to_keep": list(range(20))}
    model = neophobe.learn(audit_directory / "audit.csv")
    assert {name for name, _ in model.origin.recordings} == {f"episode_{index}" for index in range(20)}


def test_idle_time_is_summed_over_the_episodes_of_a_recording():
    def simulate_recording(seed):
        """Return an episode that rests for 2 s, and then one that never rests."""
        ramp = np.linspace(0, 1 + seed / 100, 100)
        position = np.concatenate([ramp, np.full(50, ramp[-1]), np.zeros(10), ramp])
        busy = np.repeat([1, 0, 1], [150, 10, 100])
        return pl.DataFrame({"time": np.arange(260) / 25, "position": position, "busy": busy})

    result = neophobe.audit([simulate_recording(seed) for seed in range(5)], when="busy=1")
    assert [entry.idle_seconds for entry in result.recordings] == pytest.approx([2] * 5, abs=0.3)


@pytest.mark.extended
def test_page_sorts_by_idle_time_and_duration(audit_directory):
    with launch_chromium() as browser, open_page(browser, (audit_directory / "audit.html").as_uri()) as page:
        page.get_by_role("button", name="Idle time").click()
        assert page.locator("#recordings tbody td").first.inner_text() in FAILED_NAMES
        for expected_descending in (True, False):
            page.get_by_role("button", name="Duration").click()
            cells = page.locator("#recordings tbody td:nth-child(4)").all()
            durations = [float(cell.get_attribute("data-value")) for cell in cells]
            assert durations == sorted(durations, reverse=expected_descending)


@pytest.mark.extended
def test_featureless_videos_are_refused(tmp_path):
    root = test_lerobot.write_dataset(tmp_path / "dataset", 2)
    next(root.rglob("episode_000001.mp4")).unlink()
    with pytest.raises(neophobe.NeophobeError, match="dark, blurred or erratic"):
        neophobe.audit(root)


@pytest.mark.extended
def test_episode_without_its_video_is_not_normal(tmp_path, monkeypatch):
    texture = np.random.default_rng(0).integers(0, 255, (32, 32, 3), np.uint8)
    monkeypatch.setattr(test_lerobot, "make_gray_image", lambda index: np.roll(texture, index % 8, axis=1))
    root = test_lerobot.write_dataset(tmp_path / "dataset", 2)
    next(root.rglob("episode_000001.mp4")).unlink()
    result = neophobe.audit(root)
    assert "episode_000001" in [entry.recording for entry in result.odd]


def test_data_set_without_any_video_is_incomplete_unless_the_camera_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setattr(test_lerobot, "LENGTHS", (61, 77, 52))
    monkeypatch.setattr(test_lerobot, "write_video", lambda path, indices: None)
    test_lerobot.write_dataset(tmp_path, 2)
    result = neophobe.audit(tmp_path)
    assert len(result.odd) == 3 and "its video is absent" in result.odd[-1].why
    assert not any("video" in entry.why for entry in neophobe.audit(tmp_path, ignore=test_lerobot.CAMERA).odd)


def test_good_runs_are_normal_and_a_damaged_file_does_not_stop_the_audit(tmp_path):
    assert neophobe.audit([simulate_arm(seed) for seed in range(5)]).normal
    (tmp_path / "cut.parquet").write_bytes(b"PAR1 no more")
    result = neophobe.audit([tmp_path / "cut.parquet", *(simulate_arm(seed) for seed in range(5))])
    assert [(entry.recording, entry.verdict) for entry in result.odd] == [("cut", "error")]


def test_too_few_recordings_and_a_foreign_output_file_are_refused(tmp_path):
    with pytest.raises(neophobe.NeophobeError, match="3 or more"):
        neophobe.audit([simulate_arm(0), simulate_arm(1), simulate_arm(1)])
    (tmp_path / "audit.csv").write_text("my own")
    with pytest.raises(neophobe.NeophobeError, match="not overwritten"):
        neophobe.audit([simulate_arm(seed) for seed in range(3)], tmp_path)
