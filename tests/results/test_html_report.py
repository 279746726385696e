import json
import re
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
from browser import launch_chromium, open_page
from joints import EFFORT, MARKUP_TEXT, VOLTS, get_joint_model, write_joint

import neophobe
from neophobe.alarms.debounce import Debouncer
from neophobe.alarms.events import EventTracker
from neophobe.data import Block
from neophobe.detectors.protocol import HAZARD_ROLE, SIGNALS_ROLE, Explanation, Scores
from neophobe.detectors.signals.detector import POLICY
from neophobe.engine.batch import CheckOptions, Result
from neophobe.engine.pipeline import ScoreRows, StepResult
from neophobe.imaging.stills import encode_jpeg
from neophobe.results.directory import check_into_directory, read_summary
from neophobe.results.evidence import (
    MAX_CLIP_FRAMES,
    MAX_PLOT_POINTS,
    EvidenceWriter,
    get_member_name,
    read_card,
)
from neophobe.results.html_report import ReportWriter, ScoreTimeline
from neophobe.results.levels import Levels
from neophobe.results.pages import load_templates
from neophobe.results.summary import StoredEvent, Summary
from neophobe.streams.feed import Scope
from neophobe.streams.poses import StampedPose


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as instance:
        yield instance


@pytest.fixture(scope="module")
def robot_result(robot_model, bad_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("results") / "bad"
    check_into_directory(directory, robot_model, bad_run, CheckOptions())
    return directory


def write_synthetic_report(directory, seconds, period_s, explanation, detector="hazard", warnings=()):
    """Write a report of scores at 10 Hz, with a one-second event every `period_s`."""
    times = np.arange(seconds * 10) / 10
    alarms = np.arange(len(times)) % round(period_s * 10) < 10
    values = np.random.default_rng(0).uniform(0.5, 0.8, len(times)) + alarms
    scores = Scores(times, values, [""] * len(times), lambda row: explanation)
    events = EventTracker(detector, "signals", lambda time: StampedPose()).feed(scores, alarms)
    block = Block(seconds, (), times[:0], times[:0])
    result = Result("run", Path("run"), events[1::2], [(0, seconds)], list(warnings), len(times), 0, None)
    with closing(ReportWriter(directory, get_joint_model())) as report:
        report(StepResult(block, [ScoreRows("signals", "signals", scores, alarms)], events))
        report.write(Summary.from_result(result, Levels(), {"when": None}, stamp=None))
    return directory / "report.html"


def get_time_range(page):
    return [float(page.get_attribute("canvas", f"data-{edge}")) for edge in ("from", "to")]


@pytest.mark.extended
@pytest.mark.parametrize("width", [1280, 360])
def test_report_shows_verdict_and_card_for_each_event(browser, robot_result, width):
    events = read_summary(robot_result).events
    with open_page(browser, (robot_result / "report.html").as_uri(), width) as page:
        assert page.inner_text("h1") == f"{len(events)} events in bad"
        assert page.locator(".card").count() == len(events)
        hazard, signals = page.locator(".card.hazard").first, page.locator(".card.signals").first
        assert hazard.locator("figcaption b").all_text_contents() == [
            "frame",
            "heat map",
            "nearest normal view",
        ]
        assert hazard.locator("rect.box").count() == 1
        channels = next(item for item in events if item.detector == "signals").facts["channels"]
        assert signals.locator(".channel b").all_text_contents() == [item["name"] for item in channels]
        assert signals.locator("path.band").first.get_attribute("d")


@pytest.mark.extended
def test_timeline_zooms_and_links_to_cards(browser, robot_result):
    events = read_summary(robot_result).events
    first = next(item for item in events if item.detector == "hazard")
    with open_page(browser, (robot_result / "report.html").as_uri()) as page:
        page.wait_for_selector("canvas[data-to]")
        _, end = get_time_range(page)
        box = page.locator("canvas").bounding_box()
        page.mouse.move(box["x"] + box["width"] / 4, box["y"] + 50)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 50)
        page.mouse.up()
        assert get_time_range(page) == pytest.approx([end / 4, end / 2], abs=0.02)
        page.click("[data-action=reset]")
        assert get_time_range(page) == [0, end]
        page.mouse.click(box["x"] + box["width"] * first.peak / end, box["y"] + 50)
        assert page.get_attribute(".card:target", "id") == f"event-{events.index(first) + 1}"
        page.click("[data-filter=hazard]")
        assert page.locator(".card.hazard:visible").count() == 0
        assert page.locator(".card.signals:visible").count() > 0


def test_clip_covers_event_and_context(robot_result):
    event = next(item for item in read_summary(robot_result).events if item.detector == "hazard")
    with ZipFile(robot_result / "evidence.zip") as archive:
        clip = json.loads(archive.read(get_member_name(event, "clip")))
    assert clip[0]["time"] < event.start < event.end < clip[-1]["time"]
    assert any(frame["heat"] for frame in clip if event.start <= frame["time"] < event.end)
    assert len(clip) <= MAX_CLIP_FRAMES


def test_long_event_plot_is_downsampled(tmp_path):
    run = write_joint(tmp_path / "run.csv", faults=[(10, 290, EFFORT, 1.0)], seconds=300)
    check_into_directory(tmp_path / "out", get_joint_model(), run, CheckOptions())
    event = max(read_summary(tmp_path / "out").events, key=lambda item: item.end - item.start)
    with ZipFile(tmp_path / "out/evidence.zip") as archive:
        card = json.loads(archive.read(get_member_name(event, "card")))
    assert card["start"] < 13 and card["end"] > 287
    assert len(card["plots"][0]["line"].split()) <= 2 * MAX_PLOT_POINTS


@pytest.mark.extended
@pytest.mark.parametrize("width", [1280, 360])
def test_plot_has_time_axis_peak_marker_and_tooltips(browser, tmp_path, width):
    run = write_joint(tmp_path / "run.csv", faults=[(4, 5, EFFORT, 2.0)])
    event = check_into_directory(tmp_path / "out", get_joint_model(), run, CheckOptions()).events[0]
    with open_page(browser, (tmp_path / "out/report.html").as_uri(), width) as page:
        plot = page.locator(".plot").first
        plot.scroll_into_view_if_needed()

        def get_center(element):
            box = element.bounding_box()
            return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

        four, five = (get_center(plot.get_by_text(f"{n} s", exact=True))[0] for n in (4, 5))
        x, y = get_center(plot.locator("path.peak"))
        assert 4 + (x - four) / (five - four) == pytest.approx(event.peak, abs=0.03)
        page.mouse.move((four + five) / 2, y)
        text = plot.locator(".active").evaluate("slice => getComputedStyle(slice, '::after').content")
        time, value, low, high = map(float, re.findall(r"-?\d[\d.]*", text))
        assert time == pytest.approx(4.5, abs=0.1) and value - (low + high) / 2 == pytest.approx(2, abs=0.3)


def test_only_crossings_outside_events_are_marked():
    times, values = np.arange(1000) / 100, np.full(1000, 0.5)
    values[200:204], values[500:600] = [1.1, 1.7, 1.2, 1.0], 3.0
    scores = Scores(times, values, [""] * 1000, lambda row: Explanation(""))
    alarms = Debouncer(POLICY).feed(times, values)
    events = EventTracker("signals", "signals", lambda time: StampedPose()).feed(scores, alarms)
    timeline = ScoreTimeline(get_joint_model())
    timeline(StepResult(None, [ScoreRows("signals", "signals", scores, alarms, SIGNALS_ROLE)], events))
    assert timeline.serialize_tracks([StoredEvent.from_event(events[-1])])[0]["crossings"] == [(2.01, 1.7)]


@pytest.mark.parametrize("size", [1, 7, 200])
def test_each_distinct_object_in_long_event_is_shown_once(tmp_path, size):
    kinds = np.repeat([0, 1, 2, 1, 3], [20, 40, 40, 40, 20])  # nothing, cone, box, cone again, cable
    times, values = np.arange(160) / 10, np.array([0.5, 2.0, 4.0, 1.5])[kinds]
    frame = {"frame": encode_jpeg(np.zeros((48, 64, 3), np.uint8))}
    names = ["nothing", "cone", "box", "cable"]
    explanations = [Explanation(names[kind], {}, frame, signature=np.eye(4)[kind]) for kind in kinds]
    tracker = EventTracker("hazard", "front", lambda time: StampedPose(), HAZARD_ROLE)
    with ZipFile(tmp_path / "evidence.zip", "w") as archive:
        evidence = EvidenceWriter(archive, ["front"])
        for block_rows in (slice(first, first + size) for first in range(0, 160, size)):
            scores = Scores(times[block_rows], values[block_rows], [], explanations[block_rows].__getitem__)
            rows = ScoreRows("hazard", "front", scores, scores.values >= 1, HAZARD_ROLE)
            events = tracker.feed(scores, rows.alarms) + (tracker.close(16) if block_rows.stop >= 160 else [])
            evidence(StepResult(Block(times[block_rows][-1], (), times[:0], times[:0]), [rows], events))
        evidence.flush()
        event = StoredEvent.from_event(events[-1])
        card = read_card(archive, event)
    assert event.explanation == "box"
    assert [(entry["text"], entry["time"]) for entry in card["objects"]] == [("cone", 2.0), ("cable", 14.0)]
    html = load_templates().get_template("card.html").module.render_card(event, card, "event", 1)
    assert html.count("<image ") == 3 and "#timeline" not in html  # only a report has a timeline


@pytest.mark.extended
def test_markup_in_names_is_escaped(browser, tmp_path):
    def rename_channel(path):
        path.write_text(path.read_text().replace("effort", f"=1+1</script>{MARKUP_TEXT}", 1))
        return path

    model = neophobe.learn([rename_channel(write_joint(tmp_path / f"{seed}.csv", seed)) for seed in range(3)])
    run = rename_channel(write_joint(tmp_path / f"{MARKUP_TEXT}.csv", faults=[(4, 5, EFFORT, 2.0)]))
    check_into_directory(tmp_path / "out", model, run, CheckOptions())
    with open_page(browser, (tmp_path / "out/report.html").as_uri()) as page:
        assert page.inner_text("h1").endswith(MARKUP_TEXT)
        assert f"=1+1</script>{MARKUP_TEXT}" in page.locator(".channel b").all_text_contents()
    assert "'=1+1" in (tmp_path / "out/scores.csv").read_text()


@pytest.mark.extended
def test_each_condition_interval_has_a_verdict(browser, tmp_path):
    run = write_joint(tmp_path / "run.csv", faults=[(7, 8, EFFORT, 2.0)])
    header, *rows = run.read_text().splitlines()
    rows = [f"{row},{int(float(row.split(',')[0]) % 6 < 4)}" for row in rows]
    run.write_text("\n".join([f"{header},mode", *rows]))
    check_into_directory(tmp_path / "out", get_joint_model(), run, CheckOptions(Scope(when="mode=1")))
    with open_page(browser, (tmp_path / "out/report.html").as_uri()) as page:
        assert page.locator(".segments a").all_text_contents() == ["1 · 0.0 s · normal", "2 · 6.0 s · alarm"]


@pytest.mark.extended
def test_headline_distinguishes_normal_run_from_silent_stream(browser, tmp_path):
    run = write_joint(tmp_path / "run.csv")
    check_into_directory(tmp_path / "out", get_joint_model(), run, CheckOptions())
    with open_page(browser, (tmp_path / "out/report.html").as_uri()) as page:
        assert page.inner_text("h1") == "All normal in run"
    rows = run.read_text().splitlines()
    run.write_text("\n".join(rows[:100] + rows[400:]))
    check_into_directory(tmp_path / "out", get_joint_model(), run, CheckOptions())
    with open_page(browser, (tmp_path / "out/report.html").as_uri()) as page:
        assert "silent" in page.text_content(".card.health h3")


@pytest.mark.extended
def test_arbitrary_explanation_is_rendered(browser, tmp_path):
    jpeg = encode_jpeg(np.zeros((48, 64, 3), np.uint8))
    full = Explanation("anomaly", pictures=dict.fromkeys(["input", "reconstruction", "error"], jpeg))
    for explanation in (full, replace(full, pictures={})):
        with open_page(browser, write_synthetic_report(tmp_path, 5, 5, explanation).as_uri()) as page:
            assert page.text_content(".card h3") == "anomaly"
            assert page.locator("figcaption b").all_text_contents() == list(explanation.pictures)


@pytest.mark.extended
def test_one_hour_with_500_events_is_under_25_mb(browser, tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (240, 320, 3), np.uint8)
    images = dict.fromkeys(["frame", "nearest normal view"], encode_jpeg(noise))
    assert 500 * sum(map(len, images.values())) > 25e6
    heat = np.random.default_rng(0).uniform(0.5, 2, (16, 16))
    report = write_synthetic_report(
        tmp_path, 3600, 7.2, Explanation("anomaly", {"box": [0, 0, 1, 1]}, images, heat)
    )
    assert report.stat().st_size < 25e6
    with open_page(browser, report.as_uri()) as page:
        assert page.locator(".card img").count() == 500
        page.click("#event-500 .interval")
        assert get_time_range(page)[0] > 3580


@pytest.mark.extended
def test_plots_have_round_ticks_and_shared_cursor_and_cards_can_be_filtered(browser, tmp_path):
    faults = [(2, 3, EFFORT, 2.0), (2, 3, VOLTS, 0.5), (8, 9, EFFORT, 15.0)]
    run = write_joint(tmp_path / "run.csv", faults=faults)
    events = check_into_directory(tmp_path / "out", get_joint_model(), run, CheckOptions()).events
    with open_page(browser, (tmp_path / "out/report.html").as_uri()) as page:
        plots = page.locator("#event-1 .plot").all()
        assert len(plots) >= 2
        for plot, channel in zip(plots, events[0].facts["channels"], strict=False):
            ticks = [float(text) for text in plot.locator(".axis span").all_text_contents()]
            assert f"{ticks[0] - ticks[1]:.3e}"[:5] in ("1.000", "2.000", "5.000")
            assert all(ticks[-1] <= channel[key] <= ticks[0] for key in ("observed", "expected"))
        plots[0].locator(".tooltips").hover()
        cursors = [plot.locator(".active").bounding_box()["x"] for plot in plots]
        assert cursors == [cursors[0]] * page.locator(".active").count()
        assert len({plot.locator(".active").get_attribute("data-text").split()[0] for plot in plots}) == 1
        page.fill("#search", f"{events[1].start:.2f} EFFORT")
        assert [card.get_attribute("id") for card in page.locator(".card:visible").all()] == ["event-2"]


@pytest.mark.extended
def test_several_warnings_are_collapsed(browser, tmp_path):
    warnings = [f"{MARKUP_TEXT} {index} {'long ' * 50}" for index in range(30)]
    report = write_synthetic_report(tmp_path, 5, 5, Explanation("anomaly"), warnings=warnings)
    with open_page(browser, report.as_uri(), 360) as page:
        assert page.locator(".warning").bounding_box()["height"] < 50
        page.click("text=30 warnings")
        assert page.locator(".warning li:visible").all_text_contents() == warnings
