import csv
import os
import shutil
from pathlib import Path

import pytest
from browser import launch_chromium, open_page
from joints import (
    EFFORT,
    MARKUP_TEXT,
    VOLTS,
    get_joint_model,
    read_output_files,
    run_command,
    save_joint_model,
    write_joint,
)

from neophobe import NeophobeError, learn
from neophobe.fleet.jobs import claim_directories
from neophobe.fleet.origins import compile_robot_pattern, create_robot_resolver, infer_day
from neophobe.results.directory import read_summary


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def check(tmp_path):
    model = save_joint_model(tmp_path)
    return lambda *arguments: run_command("check", model, *arguments, "-o", tmp_path / "out")


@pytest.mark.extended
def test_failed_recording_stops_no_other_and_overview_is_sorted_by_severity(check, tmp_path):
    write_joint(tmp_path / "logs/a.csv")
    write_joint(tmp_path / "logs/b.csv", faults=[(4, 5, EFFORT, 0.5)])
    write_joint(tmp_path / "logs/=1+1.csv", faults=[(4, 5, EFFORT, 5.0)])
    write_joint(tmp_path / f"logs/{MARKUP_TEXT} #1?.csv", faults=[(4, 5, EFFORT, 2.0)])
    (tmp_path / "logs/broken.mcap").write_bytes(b"no bag")
    result = check(tmp_path / "absent.csv", tmp_path / "logs")
    assert result.exit_code == 2 and "absent.csv does not exist" in result.stderr
    names = ["absent", "broken", "=1+1", f"{MARKUP_TEXT} #1?", "b", "a"]
    table = read_rows(tmp_path / "out/summary.csv")
    assert [row["recording"] for row in table] == [name.replace("=1+1", "'=1+1") for name in names]
    assert [row["verdict"] for row in table] == ["error", "error", "events", "events", "events", "normal"]
    with (
        launch_chromium() as browser,
        open_page(browser, (tmp_path / "out/index.html").as_uri(), 360) as page,
    ):
        assert page.locator("td:first-child").all_text_contents() == names
        page.locator("td a").nth(1).click()
        assert page.inner_text("h1").endswith(names[3])


def test_recordings_with_same_name_keep_their_directories(check, tmp_path):
    first, second = (write_joint(tmp_path / robot / "run.csv") for robot in "ab")
    check(first, second, first)
    shutil.rmtree(tmp_path / "out/run")
    assert "Reused an earlier result" in check(second).stdout
    check(second, first)
    paths = [read_summary(tmp_path / "out" / name).path for name in ("run", "run-2")]
    assert paths == [str(first), str(second)]


def test_rerun_reuses_result_and_exit_status(check, tmp_path):
    table = write_joint(tmp_path / "run.csv", faults=[(4, 5, EFFORT, 2.0)])
    check(table)
    inode = (tmp_path / "out/run/scores.csv").stat().st_ino
    for arguments in ([], ["--no-report"], ["--threads", 1]):
        assert check(table, *arguments).exit_code == 1
        assert (tmp_path / "out/run/scores.csv").stat().st_ino == inode


def modify_preserving_metadata(table):
    """Change the content, but not the size or the modification time."""
    before = table.stat()
    table.write_text(table.read_text().replace(",24.", ",25."))
    os.utime(table, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "recording": lambda root: modify_preserving_metadata(root / "run.csv"),
    "write-ahead log": lambda root: (root / "run.csv-wal").touch(),
    "model": lambda root: (
        get_joint_model().teach(root / "run.csv", normal=True).save(root / "joint.neophobe")
    ),
    "file deleted": lambda root: (root / "out/run/report.html").unlink(),
    "file truncated": lambda root: os.truncate(root / "out/run/scores.csv", 100),
    "budget": lambda root: ["--false-alarms", "1/day"],
    "interval": lambda root: ["--from", "1"],
    "reading": lambda root: ["--time-unit", "s"],
    "output": lambda root: ["--mcap"],
    "again": lambda root: ["--again"],
}


@pytest.mark.parametrize("change", CHANGES)
def test_stale_result_is_not_reused(check, tmp_path, change):
    table = write_joint(tmp_path / "run.csv")
    check(table)
    assert "Reused an earlier result" in check(table).stdout
    output_text = check(table, *CHANGES[change](tmp_path) or ()).stdout
    assert "Results in" in output_text and "Reused an earlier result" not in output_text


def test_overview_includes_only_valid_earlier_results(check, tmp_path):
    archived, changed, new = (
        write_joint(tmp_path / f"{name}.csv", seed)
        for seed, name in enumerate(("archived", "changed", "new"), 9)
    )
    check(archived, changed)
    archived.unlink()
    modify_preserving_metadata(changed)
    check(new)
    assert sorted(row["recording"] for row in read_rows(tmp_path / "out/summary.csv")) == ["archived", "new"]
    check(new, "--false-alarms", "1/day")
    assert [row["recording"] for row in read_rows(tmp_path / "out/summary.csv")] == ["new"]
    assert "2 earlier results" in (tmp_path / "out/index.html").read_text()


def test_results_inside_input_directory_are_not_recordings(check, tmp_path):
    for seed, name in enumerate("ab", 9):
        write_joint(tmp_path / f"{name}.csv", seed)
    check(tmp_path)
    before = read_output_files(tmp_path / "out")
    assert check(tmp_path).exit_code == 0
    assert read_output_files(tmp_path / "out") == before
    assert [name for name, _ in learn(tmp_path).origin.recordings] == ["a", "b"]


def test_user_files_are_not_replaced(check, tmp_path):
    table = write_joint(tmp_path / "run.csv")
    (tmp_path / "out/run").mkdir(parents=True)
    (tmp_path / "out/run/video.mp4").write_text("mine")
    assert "run-2" in check(table).stdout
    (tmp_path / "out/summary.csv").write_text("mine")
    with pytest.raises(NeophobeError, match="not overwritten"):
        check(table)
    assert [read_output_files(tmp_path / "out")[name] for name in ("run/video.mp4", "summary.csv")] == [
        b"mine"
    ] * 2


@pytest.mark.extended
def test_slow_wear_appears_in_trend_of_its_robot_and_channel(check, tmp_path):
    for day in range(6):
        write_joint(tmp_path / f"logs/sound/2026-03-0{day + 1}/run.csv", 10 + day)
        wear = [(0, 99, VOLTS, 0.004 * day)]
        write_joint(tmp_path / f"logs/worn/2026-03-0{day + 1}/run.csv", 20 + day, wear)
    result = check(tmp_path / "logs")
    first = next(line for line in result.stdout.splitlines() if "Rising" in line)
    assert "volts of worn" in first and "of sound" not in result.stdout
    trend = [
        row
        for row in read_rows(tmp_path / "out/trend.csv")
        if (row["robot"], row["name"]) == ("worn", "volts")
    ]
    assert [row["day"] for row in trend] == [f"2026-03-0{day + 1}" for day in range(6)]
    with launch_chromium() as browser, open_page(browser, (tmp_path / "out/index.html").as_uri()) as page:
        assert page.locator("#trend summary b").all_text_contents() == ["worn", "sound"]
        assert "volts" in page.locator(".trend.bad b").all_text_contents()


@pytest.mark.parametrize(
    ("path_format", "pattern", "robots"),
    [
        ("/logs/{}/bags/run.mcap", None, ["01", "02"]),
        ("/logs/2026/03/04/r{}/run.mcap", None, ["r01", "r02"]),
        ("/logs/arm/2026-03-{}/run.mcap", None, ["arm", "arm"]),
        ("/logs/{}/2026-03-04/run.mcap", None, ["01", "02"]),
        ("/logs/201955012{}/2026-03-04/run.mcap", None, ["20195501201", "20195501202"]),
        ("/logs/202103040{}/run.mcap", None, ["20210304001", "20210304002"]),
        ("/logs/20{}/2026-03-04/run.mcap", None, ["2001", "2002"]),
        ("/logs/2019-55-{}/run.mcap", None, ["2019-55-01", "2019-55-02"]),
        ("/logs/arm/202603{}T101500/run.mcap", None, ["arm", "arm"]),
        ("/logs/arm/2026/{}/run.mcap", None, ["arm", "arm"]),
        ("/logs/arm{}_monday.mcap", r"(arm\d+)_", ["arm01", "arm02"]),
    ],
)
def test_robot_is_inferred_from_path(path_format, pattern, robots):
    paths = [Path(path_format.format(number)) for number in ("01", "02")]
    assert (
        list(map(create_robot_resolver(paths, pattern and compile_robot_pattern(pattern)), paths)) == robots
    )


def test_archive_directory_is_not_a_robot():
    names = ["logs/a/1", "logs/b/2", "logs/archive/a/3", "backup/c/2026-03-04/4", "logs/archive/5"]
    paths = [Path("/data", name) for name in names]
    assert list(map(create_robot_resolver(paths, None), paths)) == ["a", "b", "a", "c", "other"]


def test_serial_number_is_not_a_date():
    assert str(infer_day(Path("/logs/2026-03-04/20210304001/run.csv"), None)) == "2026-03-04"


def test_clock_takes_precedence_over_path_for_day():
    path = Path("/logs/rosbag2_2026_03_04-10_00_00")
    assert [str(infer_day(path, clock)) for clock in (1.8e9, 12.0)] == ["2027-01-15", "2026-03-04"]


def test_concurrent_checks_assign_distinct_directories(tmp_path):
    first, second = (write_joint(tmp_path / robot / "run.csv") for robot in "ab")
    arguments = ("check", save_joint_model(tmp_path), second, "-o", tmp_path / "out")
    with claim_directories([first], tmp_path / "out") as (directory,):  # simulates a running check
        assert run_command(*arguments).exit_code == 0
    assert directory.name == "run" and read_summary(tmp_path / "out/run-2").path == str(second)
    assert not list((tmp_path / "out").glob(".partial*"))


@pytest.mark.parametrize(("name", "status"), [("tuesday.tdms", 1), ("notes.md", 0)])
def test_skipped_file_is_listed_and_is_incomplete_if_it_may_hold_data(tmp_path, name, status):
    for day in ("sunday", "monday"):
        write_joint(tmp_path / f"logs/{day}.csv")
    (tmp_path / "logs" / name).write_bytes(bytes(range(256)))
    result = run_command("check", save_joint_model(tmp_path), tmp_path / "logs", "-o", tmp_path / "out")
    page = (tmp_path / "out/index.html").read_text()
    assert result.exit_code == status and name in result.output and name in page
    assert ("All normal" in page) == (status == 0)


def test_entry_without_result_remains_until_rechecked_or_deleted(check, tmp_path):
    def read_verdicts():
        return {row["recording"]: row["verdict"] for row in read_rows(tmp_path / "out/summary.csv")}

    damaged, other = write_joint(tmp_path / "monday/a.csv"), write_joint(tmp_path / "tuesday/b.csv", 10)
    check(damaged)
    damaged.write_text("no table")
    (tmp_path / "monday/c.tdms").write_bytes(bytes(range(256)))
    check(tmp_path / "monday", tmp_path / "typo.csv")
    for _ in range(2):
        assert check(other).exit_code == 0
        assert read_verdicts() == {"a": "error", "c.tdms": "incomplete", "b": "normal"}
        assert "All normal" not in (tmp_path / "out/index.html").read_text()
    (tmp_path / "monday/c.tdms").unlink()
    check(write_joint(damaged))
    assert read_verdicts() == {"a": "normal", "b": "normal"}
