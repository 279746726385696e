import re
import shutil
import socket
import threading
import urllib.request
from contextlib import contextmanager

import pytest
from browser import launch_chromium, open_page
from episode_task import simulate_episode, write_episodes
from joints import EFFORT, MARKUP_TEXT, VOLTS, run_command, save_joint_model, start_command, write_joint
from review_setup import get_event_at, list_decision_labels, save_all_lessons

import neophobe
from neophobe import NeophobeError
from neophobe.recordings.labels import read_labels
from neophobe.review.reviewer import Reviewer
from neophobe.review.server import create_app, create_server
from neophobe.review.store import read_decisions

pytestmark = pytest.mark.extended

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as instance:
        yield instance


@pytest.fixture
def checked(tmp_path):
    """A result with two similar events in `volts`, and a weaker event in `effort`."""
    faults = [(2, 3, VOLTS, 1.0), (7, 8, VOLTS, 1.0), (12, 13, EFFORT, 0.25)]
    table = write_joint(tmp_path / f"logs/=1+1{MARKUP_TEXT}.csv", faults=faults, seconds=16)
    model = save_joint_model(tmp_path)
    assert run_command("check", model, table, "-o", tmp_path / "out").exit_code == 1
    return model, tmp_path / "out", table


@contextmanager
def serve_review(reviewer):
    server = create_server(reviewer, 0)
    thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02})
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.port}/"
    finally:
        server.shutdown()
        thread.join()


def test_decide_teach_undo_and_export_by_keyboard(browser, checked, tmp_path):
    model, output, table = checked
    with serve_review(Reviewer(model, output)) as url, open_page(browser, url) as page:
        expect(page.locator("#members h2")).to_contain_text("2 similar events")
        assert page.locator("#groups .tile").count() == 2
        assert page.inner_text("#members .tile b") == table.stem
        page.keyboard.press("h")
        expect(page.locator("#card .number")).to_have_text("3")
        assert [item.verdict for item in read_decisions(output / "decisions.json").values()] == [
            "harmless"
        ] * 2
        page.keyboard.press("n")
        page.keyboard.type(f"={MARKUP_TEXT}\n")
        expect(page.locator("#progress")).to_have_text("3 of 3 events decided")
        page.keyboard.press("t")
        expect(page.locator("#changes li")).to_have_text(
            [re.compile(r"\(harmless\): .*silenced$")] * 2 + [re.compile("renamed '=<script>")]
        )
        assert not neophobe.load(model).lessons
        page.keyboard.press("Enter")
        expect(page.locator("#message")).to_contain_text("Taught 3 lessons")
        assert page.locator("#groups .pill").all_text_contents() == [
            "harmless · taught",
            f"real: ={MARKUP_TEXT} · taught",
        ]
        (remaining,) = neophobe.load(model).check(table).events
        assert remaining.explanation.facts["hazard"] == f"={MARKUP_TEXT}"

        page.keyboard.press("h")
        expect(page.locator("#message")).to_contain_text("Remove that lesson first")
        page.click("#remove-lesson")
        expect(page.locator("#groups .pill").last).to_contain_text("not taught")
        expect(page.locator("#teach")).to_contain_text("Nothing to teach")
        assert len(neophobe.load(model).lessons) == 2
        page.keyboard.press("r")
        expect(page.locator("#teach")).to_contain_text("Teach 1 lesson")
        with page.expect_download() as download:
            page.click("text=Export labels")
        download.value.save_as(tmp_path / "labels.csv")
    labels = read_labels(tmp_path / "labels.csv")
    assert [(item.recording, round(item.start), item.label) for item in labels if item.label != "normal"] == [
        (table.stem, 12, f"={MARKUP_TEXT}")
    ]
    assert not re.search("(^|,)=", (tmp_path / "labels.csv").read_text(), re.MULTILINE)


def test_single_event_decision_persists_after_restart(browser, checked):
    model, output, _ = checked
    with serve_review(Reviewer(model, output)) as url, open_page(browser, url, 360) as page:
        expect(page.locator("#card h3")).to_contain_text("volts")
        for key in ("ArrowRight", "Shift+R"):
            page.keyboard.press(key)
        expect(page.locator("#members .pill")).to_have_text(["", "real"])
    (directory,) = (path for path in output.iterdir() if path.is_dir())
    with serve_review(Reviewer(model, directory)) as url, open_page(browser, url) as page:
        expect(page.locator("#groups .pill").first).to_have_text("1 of 2 decided")
        page.keyboard.press("u")
        expect(page.locator("#message")).to_contain_text("1 event of that group kept")
        for key in ("ArrowRight", "Shift+U"):
            page.keyboard.press(key)
        expect(page.locator("#progress")).to_have_text("0 of 3 events decided")


def test_camera_event_plays_and_lesson_uses_dragged_box(browser, robot_model_file, bad_run, tmp_path):
    model = shutil.copy(robot_model_file, tmp_path / "robot.neophobe")
    run_command("check", model, bad_run, "-o", tmp_path / "out", "--to", 2.6)
    with serve_review(reviewer := Reviewer(model, tmp_path / "out")) as url, open_page(browser, url) as page:
        (event,) = (item for item in reviewer.results.events.values() if item.stored.detector == "hazard")
        page.click("#groups .tile:has(.hazard)")
        expect(page.locator("#heat")).to_be_visible()
        page.keyboard.press("m")
        expect(page.locator("#heat")).to_be_hidden()
        expect(page.locator("#screen")).to_have_attribute(
            "style", re.compile("--aspect")
        )  # the frame has loaded
        screen = page.locator("#screen")
        size = screen.bounding_box()
        corner = {"x": size["width"] * 0.02, "y": size["height"] * 0.02}
        opposite_corner = {"x": size["width"] * 0.7, "y": size["height"] * 0.9}
        screen.drag_to(screen, source_position=corner, target_position=opposite_corner)
        expect(page.locator("#reset")).to_be_enabled()
        initial_frame = page.get_attribute("#frame", "src")
        page.keyboard.press("Space")
        expect(page.locator("#frame")).not_to_have_attribute("src", initial_frame)
        page.keyboard.press("h")
        expect(page.locator("#teach")).to_contain_text("Teach 1 lesson")
    (lesson,) = reviewer.propose_lessons().lessons.values()
    assert lesson.box == pytest.approx([0.02, 0.02, 0.7, 0.9], abs=0.02)
    assert lesson.at == pytest.approx(event.stored.peak, abs=0.3)


def test_state_is_shared_between_tabs_restarts_and_commands(browser, checked, tmp_path):
    model, output, table = checked
    with (
        serve_review(Reviewer(model, output)) as url,
        open_page(browser, url) as page,
        open_page(browser, url) as other,
    ):
        expect(other.locator("#card h3")).to_contain_text("volts")
        page.dblclick("#harmless", delay=150)
        expect(page.locator("#card .number")).to_have_text("3")
        expect(other.locator("#progress")).to_have_text("2 of 3 events decided")
        other.keyboard.press("ArrowDown")
        expect(other.locator("#card .number")).to_have_text("3")
        other.keyboard.press("n")
        other.keyboard.type("jam\n")
        expect(page.locator("#name")).to_have_value("jam")
        page.keyboard.press("r")
        expect(page.locator("#message")).to_contain_text("Every event is decided")
        first = [(2, "harmless"), (7, "harmless"), (12, "real: jam")]
        assert list_decision_labels(Reviewer(model, output)) == first

        page.keyboard.press("t")
        expect(page.locator("#proposal")).to_be_visible()
        assert run_command("teach", model, table, "--from", 0.2, "--to", 1, "--normal").exit_code == 0
        page.keyboard.press("Enter")
        expect(page.locator("#message")).to_contain_text("changed after the preview")
        page.keyboard.press("t")
        page.click("#save")
        expect(page.locator("#message")).to_contain_text("Taught 3 lessons")
        assert len(neophobe.load(model).lessons) == 4

        run_command("check", model, table, "-o", output)
        expect(page.locator("#progress")).to_have_text("1 of 1 event decided")
        expect(page.locator("#card h3")).to_contain_text("jam")
        expect(page.locator("#groups .pill")).to_have_text(["real: jam · taught"])

    (tmp_path / "archive").mkdir()
    table = table.rename(tmp_path / "archive/moved.csv")
    table.chmod(0o444)
    run_command("check", model, table, "-o", output)
    with serve_review(Reviewer(model, output)) as url, open_page(browser, url) as page:
        expect(page.locator("#progress")).to_have_text("1 of 1 event decided")
        page.route("**/state", lambda route: route.fulfill(json={}))  # hides the next lesson from the page
        assert run_command("teach", model, table, "--from", 15, "--to", 15.5, "--normal").exit_code == 0
        page.click("#show-lessons")
        expect(page.locator("#model-lessons li").last).to_contain_text("jam")
        page.locator("#model-lessons li button").last.click()
        expect(page.locator("#message")).to_contain_text(re.compile("Removed .* the hazard 'jam'"))
    assert [(round(item.end), item.name) for item in neophobe.load(model).lessons][-1] == (16, "")
    assert not any(item.name for item in neophobe.load(model).lessons)
    assert list_decision_labels(Reviewer(model, output)) == first


def test_exception_in_group_is_not_silenced_without_confirmation(browser, checked):
    model, output, table = checked
    with serve_review(Reviewer(model, output)) as url, open_page(browser, url, 360) as page:
        expect(page.locator("#card h3")).to_contain_text("volts")
        page.keyboard.press("Shift+R")
        expect(page.locator("#progress")).to_have_text("1 of 3 events decided")
        page.keyboard.press("h")
        expect(page.locator("#message")).to_contain_text("1 event of that group kept")
        page.keyboard.press("h")
        expect(page.locator("#groups .pill")).to_have_text(["2 of 2 decided", "harmless"])
        page.keyboard.press("t")
        expect(page.locator("#proposal-title")).to_have_text("This would silence 1 event marked real")
        expect(page.locator("#confirm")).to_be_in_viewport(ratio=1)
        page.keyboard.press("Escape")
        expect(page.locator("#message")).to_have_text("Nothing was taught.")
        page.keyboard.press("t")
        expect(page.locator("#lessons .bad")).to_be_visible()
        page.keyboard.press("Enter")
        expect(page.locator("#proposal-title")).to_have_text("Save 1 lesson?")
        page.keyboard.press("Enter")
        expect(page.locator("#message")).to_contain_text("Taught 1 lesson")
        assert len(neophobe.load(model).check(table).events) == 2
        page.keyboard.press("t")
        page.click("#confirm")
        expect(page.locator("#teach")).to_contain_text("Nothing to teach")
    assert len(neophobe.load(model).lessons) == 2


def test_navigation_keys_work_and_errors_are_visible_on_small_screen(browser, checked):
    model, output, _ = checked
    with serve_review(reviewer := Reviewer(model, output)) as url, open_page(browser, url, 320) as page:
        page.set_viewport_size({"width": 320, "height": 560})
        number = page.locator("#card .number")
        first, second = (str(event.index + 1) for event in reviewer.results.groups[0])
        expect(number).to_have_text(first)
        for key, expected in (("Down", "3"), ("Left", second), ("Left", first), ("Down", "3"), ("Up", first)):
            page.keyboard.press(f"Arrow{key}")
            expect(number).to_have_text(expected)
        page.keyboard.press("n")
        page.keyboard.type("left behind")
        page.click("#groups .tile >> nth=1")
        expect(number).to_have_text("3")
        for key, time in (("i", "12.25"), ("o", "12.75")):
            page.locator("#seek").fill(time)
            page.keyboard.press(key)
        expect(page.locator("#to")).to_have_value("12.75")
        page.keyboard.press("r")
        expect(number).to_have_text(first)
        (item,) = reviewer.list_decisions()
        assert (item.label, item.aim.start, item.aim.end) == ("real", 12.25, 12.75)
        for key in ("n", "x", "Escape", "n", "y", "Shift+Enter"):
            page.keyboard.press(key)
        expect(page.locator("#members .pill")).to_have_text(["real: y", ""])
        page.keyboard.press("Shift+H")
        expect(page.locator("#members .pill")).to_have_text(["real: y", "harmless"])
        expect(number).to_have_text(second)
        page.keyboard.press("ArrowLeft")
        page.keyboard.press("Shift+U")
        expect(page.locator("#members .pill")).to_have_text(["", "harmless"])

        page.locator("#region").scroll_into_view_if_needed()
        page.keyboard.press("n")
        page.keyboard.type("normal\n")
        expect(page.locator("#message")).to_contain_text("needs a name")
        for part in ("#message", "#harmless", "#teach"):
            expect(page.locator(part)).to_be_in_viewport(ratio=1)


def test_result_without_report_can_be_reviewed(browser, checked, tmp_path):
    model, _, table = checked
    run_command("check", model, table, "-o", tmp_path / "bare", "--no-report")
    with serve_review(Reviewer(model, tmp_path / "bare")) as url, open_page(browser, url) as page:
        expect(page.locator("#message")).to_contain_text("--no-report")
        expect(page.locator("#card h3")).to_contain_text("volts")


def test_cross_origin_requests_are_rejected(checked):
    reviewer = Reviewer(*checked[:2])
    client = create_app(reviewer).test_client()
    body = {"keys": list(reviewer.results.events), "verdict": "harmless", "name": ""}
    for headers in (
        {"Host": "other.test"},
        {"Origin": "http://localhost:1"},
        {"Sec-Fetch-Site": "cross-site"},
    ):
        assert client.post("/verdict", json=body, headers=headers).status_code == 403
        assert client.get("/labels.csv", headers=headers).status_code == 403
    assert client.post("/lessons/remove", data="{}", content_type="text/plain").status_code == 403
    assert client.post("/verdict", json={**body, "verdict": "maybe"}).status_code == 400
    assert not reviewer.decisions_path.exists()
    assert "frame-ancestors 'none'" in client.get("/groups").headers["Content-Security-Policy"]
    assert len(client.post("/verdict", json=body).json["decisions"]) == 3


def test_paths_and_links_outside_results_are_not_served(checked, tmp_path):
    model, output, _ = checked
    client = create_app(Reviewer(model, output)).test_client()
    for path in ("/../joint.neophobe", "/static/../server.py", "/static/%2e%2e/server.py", "/events/..%2f.."):
        assert client.get(path).status_code == 404
    (tmp_path / "other").mkdir()
    (tmp_path / "other/link").symlink_to(next(path for path in output.iterdir() if path.is_dir()))
    assert not Reviewer(model, tmp_path / "other").results.events


def test_command_listens_only_on_loopback(checked):
    psutil = pytest.importorskip("psutil")
    with start_command("review", *checked[:2]) as process:
        try:
            url = process.stdout.readline().split()[-1]
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
                assert b"Harmless" in response.read()
            assert {item.laddr.ip for item in psutil.Process(process.pid).net_connections()} == {"127.0.0.1"}
        finally:
            process.kill()


def test_invalid_states_give_clear_errors(checked, tmp_path):
    model, output, table = checked
    with pytest.raises(NeophobeError, match="contains no results"):
        Reviewer(model, tmp_path / "absent")
    reviewer = Reviewer(model, output)
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(NeophobeError, match="--port"):
        create_server(reviewer, listener.getsockname()[1])
    event = reviewer.get_groups()[0][0]
    reviewer.set_verdict([event], "harmless")
    shutil.copy(write_joint(tmp_path / "other.csv"), table)
    proposal = reviewer.propose_lessons()
    assert not proposal.lessons and "has moved or changed" in proposal.warnings[0]
    reviewer.decisions_path.write_text("{")
    with pytest.raises(NeophobeError, match="Cannot read the decisions"):
        reviewer.set_verdict([event], "real")
    assert reviewer.decisions_path.read_text() == "{"


def test_review_without_events_lists_incomplete_recordings(tmp_path):
    truncated, broken = write_joint(tmp_path / "logs/cut.csv"), tmp_path / "logs/broken.mcap"
    truncated.write_bytes(truncated.read_bytes()[:-25])
    broken.write_bytes(b"no bag")
    write_joint(tmp_path / "logs/whole.csv")
    run_command("check", model := save_joint_model(tmp_path), tmp_path / "logs", "-o", tmp_path / "out")
    response = create_app(Reviewer(model, tmp_path / "out")).test_client().get("/groups").json
    assert (response["groups"], response["incomplete"]) == ([], ["cut", "broken"])


def test_changed_recording_that_fails_check_is_not_normal(browser, tmp_path):
    model, table = save_joint_model(tmp_path), write_joint(tmp_path / "run.csv")
    assert run_command("check", model, table, "-o", tmp_path / "out").exit_code == 0
    table.write_bytes(b"")
    assert run_command("check", model, table, "-o", tmp_path / "out").exit_code == 2
    with serve_review(Reviewer(model, tmp_path / "out")) as url, open_page(browser, url) as page:
        expect(page.locator("#incomplete summary")).to_have_text("Not fully scored: run.")
        expect(page.locator("#progress")).to_have_text("No event, but some data was not scored")


def test_group_actions_preserve_named_exception_and_can_be_undone(browser, checked):
    model, output, _ = checked
    with serve_review(reviewer := Reviewer(model, output)) as url, open_page(browser, url) as page:
        members = page.locator("#members .pill")
        expect(members).to_have_count(2)
        for key in ("n", "x", "Shift+Enter"):
            page.keyboard.press(key)
        expect(members).to_have_text(["real: x", ""])
        expect(page.locator("#members .tile").last).to_have_attribute("aria-current", "true")
        page.keyboard.press("ArrowLeft")
        expect(page.locator("#name")).to_have_value("x")
        page.keyboard.press("r")
        expect(page.locator("#groups .pill").first).to_have_text("2 of 2 decided")
        expect(page.locator("#card .number")).to_have_text("3")
        page.keyboard.press("ArrowUp")
        expect(members).to_have_text(["real: x", "real"])
        for key, expected in (
            ("u", ["real: x", ""]),
            ("z", ["real: x", "real"]),
            ("z", ["real: x", ""]),
            ("z", ["", ""]),
        ):
            page.keyboard.press(key)
            expect(members).to_have_text(expected)
        expect(page.locator("#undo")).to_be_disabled()
    assert read_decisions(reviewer.decisions_path) == {}


def test_any_lesson_can_be_removed_and_results_are_then_marked_stale(browser, checked):
    model, output, table = checked
    reviewer = Reviewer(model, output)
    reviewer.set_verdict([get_event_at(reviewer, second) for second in (2, 7, 12)], "harmless")
    save_all_lessons(reviewer)
    lesson_ids = [lesson.taught_at for lesson in neophobe.load(model).lessons]
    assert run_command("check", model, table, "-o", output).exit_code == 0
    with serve_review(reviewer) as url, open_page(browser, url, 360) as page:
        expect(page.locator("#progress")).to_have_text("All normal: no event to review")
        expect(page.locator("#stale")).to_be_hidden()
        page.click("#show-lessons")
        page.locator("#model-lessons li button").nth(1).click()
        expect(page.locator("#model-lessons li")).to_have_count(2)
        page.keyboard.press("Escape")
        expect(page.locator("#progress")).to_have_text("No event, but the results are out of date")
        expect(page.locator("#stale summary")).to_contain_text("Run check again")
        assert [lesson.taught_at for lesson in neophobe.load(model).lessons] == lesson_ids[::2]
        assert "different model" in run_command("review", model, output, "--export", output / "l.csv").output
        run_command("check", model, table, "-o", output)
        expect(page.locator("#stale")).to_be_hidden()


def test_preview_lists_undecided_events_that_change(browser, checked):
    with serve_review(Reviewer(*checked[:2])) as url, open_page(browser, url) as page:
        expect(page.locator("#members .pill")).to_have_count(2)
        page.keyboard.press("Shift+H")
        expect(page.locator("#members .tile").last).to_have_attribute("aria-current", "true")
        expect(page.locator("#teach")).to_contain_text("Teach 1 lesson")
        page.keyboard.press("t")
        expected = [re.compile(rf"\({label}\): .*silenced$") for label in ("harmless", "undecided")]
        expect(page.locator("#changes li")).to_have_text(expected)


def test_signal_tiles_have_sparklines_and_filter_restricts_decisions(browser, checked):
    model, output, _ = checked
    run_command(
        "check", model, write_joint(output.parent / "monday.csv", 5, [(4, 5, VOLTS, 1.0)]), "-o", output
    )
    with serve_review(reviewer := Reviewer(model, output)) as url, open_page(browser, url) as page:
        expect(page.locator("#members .tile")).to_have_count(3)
        expect(page.locator("#groups .thumbnail svg path.line[d^=M]")).to_have_count(2)
        page.keyboard.press("f")
        page.keyboard.type("MONDAY hurricane")
        expect(page.locator("#no-match")).to_be_visible()
        page.fill("#search", "MONDAY volts")
        expect(page.locator("#groups .tile")).to_have_count(1)
        expect(page.locator("#card .interval")).to_contain_text("monday")
        page.keyboard.press("Enter")
        for _ in range(30):  # the page ignores a verdict while the filter's new selection is loading
            page.keyboard.press("h")
            page.wait_for_timeout(300)
            if reviewer.list_decisions():
                break
        expect(page.locator("#progress")).to_have_text("1 of 4 events decided")
        page.locator(".tooltips").first.hover()
        expect(page.locator(".tooltips .active")).to_have_count(page.locator("#card .plot").count())
    assert [decision.recording for decision in reviewer.list_decisions()] == ["monday"]


def test_zero_length_episode_events_are_decided_taught_and_exported(browser, tmp_path):
    model, output = tmp_path / "task.neophobe", tmp_path / "out"
    neophobe.learn([simulate_episode(seed) for seed in range(30)], episodes=True).save(model)
    paths = write_episodes(tmp_path / "logs", (100, 101), failure="aborted")
    run_command("check", model, *paths, "-o", output)
    with serve_review(reviewer := Reviewer(model, output)) as url, open_page(browser, url) as page:
        page.fill("#search", "episode run100")
        expect(page.locator("#groups .tile")).to_have_count(1)
        expect(page.locator("#groups .note")).to_contain_text("run100")
        expect(page.locator("#card .interval")).to_have_text(re.compile(r"run100, (\S+) to \1 s"))
        expect(page.locator("#region")).to_be_hidden()
        page.fill("#name", "aborted")
        page.keyboard.press("Enter")
        page.click("#teach")
        expect(page.locator("#changes li").first).to_contain_text("renamed 'aborted'")
        page.click("#save")
        expect(page.locator("#message")).to_contain_text("Taught 1 lesson")
    reviewer.export_labels(tmp_path / "labels.csv")
    labels = [(row.recording, row.label) for row in read_labels(tmp_path / "labels.csv")]
    assert labels == [("run100", "unsure"), ("run100", "aborted"), ("run101", "unsure")]
