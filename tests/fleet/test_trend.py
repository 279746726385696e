import csv
import shutil
from datetime import date

import pytest
from browser import launch_chromium, open_page
from joints import EFFORT, MARKUP_TEXT, VOLTS, run_command, save_joint_model, write_joint
from synthetic import simulate_motion, write_table

from neophobe.fleet.trend import compute_trends, group_by_robot, infer_joints
from neophobe.results.levels import Levels


def create_robot_trends(**series):
    days = enumerate(zip(*series.values(), strict=True), 1)
    levels = [
        ("arm", date(2026, 3, day), Levels((), dict(zip(series, values, strict=True))))
        for day, values in days
    ]
    return group_by_robot(compute_trends(levels))[0]


@pytest.mark.parametrize(
    ("levels", "is_rising", "is_last_day_high"),
    [
        ([0.1, 0.2, 0.3], True, False),
        ([0.1, 0.1, 0.3, 0.3], True, False),
        ([0.1, 0.1, 0.1, 0.9], False, True),
        ([0.1, 0.1, 0.9, 0.1], False, False),
        ([0.1, 0.3, 0.3, 0.3], True, False),
        ([0.1, 0.1, 0.12, 0.12], False, False),
        ([0.1, 0.1, 0.1, 0.1, 0.14, 0.14], True, False),
        ([0.1, 0.5], False, True),
        ([0.01, 0.015, 0.02, 0.025], False, False),
    ],
)
def test_rise_requires_more_than_one_high_day(levels, is_rising, is_last_day_high):
    (trend,) = create_robot_trends(effort=levels).trends
    assert (trend.is_rising, trend.is_last_day_high) == (is_rising, is_last_day_high)


def test_rise_must_exceed_daily_noise():
    increased = [0.03, 0.06, 0.07]
    all_increased = create_robot_trends(a=increased, b=increased, c=[0.04, 0.07, 0.07])
    assert not all_increased.rising_trends and len(all_increased.last_day_high_trends) == 3
    assert [
        trend.name for trend in create_robot_trends(a=increased, b=[0.03] * 3, c=[0.04] * 3).rising_trends
    ] == ["a"]
    assert not create_robot_trends(a=[0.1, 0.1, 0.3, 0.1, 0.2, 0.2]).rising_trends
    monotonic = [0.03, 0.1, 0.2, 0.3, 0.4, 0.5]
    assert len(create_robot_trends(a=monotonic, b=monotonic).rising_trends) == 2


def test_joints_are_sorted_by_rise_and_smaller_rises_are_secondary():
    robot = create_robot_trends(
        q_0=[0.1] * 3, current_0=[0.1] * 3, q_3=[0.001, 0.1, 0.1], current_2=[0.2, 0.6, 0.9], q_2=[0.1] * 3
    )
    assert [trend.name for trend in robot.rising_trends] == ["current_2"]
    assert [trend.name for trend in robot.trends if trend.is_secondary] == ["q_3"]
    assert next(iter(robot.group_by_joint())) == "joint 2"
    assert [trend.name for trend in robot.group_by_joint()["joint 2"]] == ["current_2", "q_2"]


@pytest.mark.parametrize(
    ("names", "joint"),
    [
        (["q_2", "qd_2", "target_current_2", "joint_temperatures_2"], "joint 2"),
        (["Position7", "Cur7"], "joint 7"),
        (
            ["/joint_states/elbow_joint/effort", "/joint_states/elbow_joint/position"],
            "/joint_states/elbow_joint",
        ),
        (["/arm/effort/wrist_1", "/arm/velocity/wrist_1"], "/arm/wrist_1"),
        (["position/x", "velocity/x"], None),
        (["position", "velocity"], None),
        (["current_1", "current_2"], None),
    ],
)
def test_channels_are_grouped_by_joint(names, joint):
    assert infer_joints(names) == (dict.fromkeys(names, joint) if joint else {})


@pytest.fixture
def check(tmp_path):
    model = save_joint_model(tmp_path)

    def run_check(*names, budget="1/h"):
        paths = [tmp_path / name for name in names]
        return run_command("check", model, *paths, "-o", tmp_path / "out", "--false-alarms", budget)

    return run_check


def write_days(directory, days, seed=10, wear=0.0):
    for day in days:
        write_joint(directory / f"2026-03-0{day}/run.csv", seed + day, [(0, 99, VOLTS, wear * (day - 1))])


def read_robot_days(tmp_path):
    with (tmp_path / "out/summary.csv").open(newline="") as file:
        return sorted((row["robot"], row["day"][-1]) for row in csv.DictReader(file))


def test_wear_below_threshold_is_not_reported_as_normal(check, tmp_path):
    write_days(tmp_path / "logs/sound", range(1, 5), 30)
    write_days(tmp_path / "logs/worn", range(1, 7), 20, wear=0.0015)
    result, page = check("logs"), (tmp_path / "out/index.html").read_text()
    assert "10 normal" in result.stdout and result.exit_code == 1
    assert "Rising levels in 1 robot" in page and "All normal" not in page and "verdict bad" in page
    assert check("logs/sound").exit_code == 0


def test_single_high_day_is_reported_without_alarm(check, tmp_path):
    write_days(tmp_path / "logs/arm", (1, 2, 3), 30)
    write_days(tmp_path / "logs/arm", (4,), 30, wear=0.003)
    # A strict budget keeps that day under the threshold.
    result, page = check("logs", budget="1/week"), (tmp_path / "out/index.html").read_text()
    assert (
        result.exit_code == 0
        and "Higher on the last day" in result.stdout
        and "Higher on the last day" in page
    )


def test_two_days_give_no_trend(check, tmp_path):
    write_days(tmp_path / "logs/arm", (1, 4), wear=0.004)
    result, page = check("logs"), (tmp_path / "out/index.html").read_text()
    assert "No wear trend yet" in result.stdout and "needs 3 days" in page and "none rising" not in page


@pytest.mark.parametrize(("target", "transfer"), [("old", shutil.move), ("logs/archive", shutil.copy)])
def test_moved_recording_counts_once_with_original_robot_and_day(check, tmp_path, target, transfer):
    write_days(tmp_path / "logs/a", (1, 2))
    write_days(tmp_path / "logs/b", (1,), 20)
    check("logs")
    (tmp_path / target).mkdir()
    transfer(tmp_path / "logs/a/2026-03-01/run.csv", tmp_path / target / "kept.csv")
    for inputs in (["logs", target], ["logs"]):
        check(*inputs)
        assert read_robot_days(tmp_path) == [("a", "1"), ("a", "2"), ("b", "1")]
        assert "Left out" not in (tmp_path / "out/index.html").read_text()


def test_new_recordings_in_renamed_tree_keep_their_robots(check, tmp_path):
    write_days(tmp_path / "logs/a", (1,))
    write_days(tmp_path / "logs/b", (1,), 20)
    check("logs")
    write_days((tmp_path / "logs").rename(tmp_path / "disk") / "a", (2,))
    check("disk")
    assert read_robot_days(tmp_path) == [("a", "1"), ("a", "2"), ("b", "1")]


@pytest.mark.extended
def test_report_is_not_modified_and_shows_origin_when_opened_from_index(check, tmp_path):
    write_days(tmp_path / "logs/a", (1,))
    check("logs")
    report = tmp_path / "out/run/report.html"
    expected = report.read_bytes()
    write_days(tmp_path / "logs" / MARKUP_TEXT, (2,))
    check("logs")
    assert report.read_bytes() == expected
    assert check("logs").stdout.count("Reused an earlier result") == 2
    with launch_chromium() as browser, open_page(browser, (tmp_path / "out/index.html").as_uri()) as page:
        for name, origin in (("run", "a · 2026-03-01"), ("run-2", f"{MARKUP_TEXT} · 2026-03-02")):
            page.get_by_role("link", name=name, exact=True).click()
            page.wait_for_selector("#back:visible")
            assert page.title() == f"{origin} · run · neophobe"
            assert page.text_content("h1").endswith(f"{origin} · run")
            page.click("#back")
        page.goto(report.as_uri())
        assert page.is_hidden("#back")


@pytest.mark.parametrize("start", [0, 5])
@pytest.mark.parametrize("fault", ["frozen", "zeroed"])
def test_time_with_failed_sensor_is_excluded_from_trend(check, tmp_path, fault, start):
    write_days(tmp_path / "logs/arm", (1, 2, 3, 4, 6), 20, wear=0.004)
    times, values = simulate_motion(25)
    values[:, VOLTS] += 0.016
    is_failed = times >= start
    values[is_failed, EFFORT] = values[is_failed, EFFORT][0] if fault == "frozen" else 0.0
    write_table(tmp_path / "logs/arm/2026-03-05/run.csv", times, values)
    rising = [line for line in check("logs").stdout.splitlines() if "Rising" in line]
    assert len(rising) == 1 and "volts of arm" in rising[0]
    with (tmp_path / "out/trend.csv").open(newline="") as file:
        levels = [float(row["level"]) for row in csv.DictReader(file) if row["name"] == "effort"]
    assert len(levels) == (6 if start else 5) and max(levels) < 2 * min(levels)


@pytest.mark.extended
def test_index_has_dated_axes_and_filter(check, tmp_path):
    write_days(tmp_path / "logs/alpha", (1, 2, 4, 7), wear=0.002)
    write_days(tmp_path / "logs/beta", (1,), 30)
    check("logs")
    with (
        launch_chromium() as browser,
        open_page(browser, (tmp_path / "out/index.html").as_uri(), 360) as page,
    ):
        plot = page.locator(".trend").first
        assert plot.locator(".ticks span").all_text_contents() == ["1 Mar", "3 Mar", "5 Mar", "7 Mar"]
        assert plot.locator(".axis span").all_text_contents()[-1] == "0"
        page.fill("#search", "alpha 03-04")
        assert page.locator("tbody tr:visible .robot").all_text_contents() == ["alpha"]
        assert page.inner_text("#match-count") == "1 of 5"
