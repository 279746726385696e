"""Runs the manual's examples on simulated recordings: the current ones, and those of each release."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import typer
from episode_task import simulate_episode, write_episodes
from fixtures import scenarios
from joints import run_command
from recordings.factories import JOINT_STATE, serialize_message
from synthetic import simulate_motion, write_images, write_table

import neophobe
from neophobe.cli import app
from neophobe.recordings import ReadOptions

ROOT = Path(__file__).resolve().parents[1]
# The code blocks of the pages of commits 84bbee8 and da509de.
RELEASED_MANUALS = sorted(ROOT.glob("tests/fixtures/*/manual"))


def extract_code(page, language=r"\w*"):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return "".join(text for tag, text in blocks if re.fullmatch(language, tag))


def get_page_id(page):
    return "/".join(page.relative_to(ROOT).parts[-3:])


def list_editions(name, language, directories=(*RELEASED_MANUALS, ROOT / "docs")):
    """Return a test parameter for each distinct edition of a page's examples."""
    pages = [directory / name for directory in directories if (directory / name).exists()]
    editions = {extract_code(page, language): get_page_id(page) for page in pages}
    assert editions and all(editions)
    return [pytest.param(code, id=page_id) for code, page_id in editions.items()]


def parse_commands(code):
    """Return the arguments of each `neophobe` line, except usage summaries with [optional] parts."""
    lines = re.findall(r"^neophobe (.*)", code.replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines if "[--" not in line]


@pytest.fixture
def project_directory(good_runs, bad_run, robot_model_file, tmp_path, monkeypatch):
    (tmp_path / "good").mkdir()
    for number, path in enumerate(good_runs, 1):
        shutil.copy(path, tmp_path / "good" / f"run{number}.mcap")
    shutil.copy(bad_run, tmp_path / "today.mcap")
    shutil.copy(bad_run, tmp_path / "run.mcap")
    shutil.copy(robot_model_file, tmp_path / "robot.neophobe")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def directory_with_places(tmp_path, monkeypatch):
    """Create the files that the pages name, and a small model that knows a place."""

    def write_walk(name, rooms, rate=10):
        Path(name).parent.mkdir(exist_ok=True)
        images = [scenarios.render_view(room, step) for step, room in enumerate(rooms)]
        scenarios.write_messages(Path(name), scenarios.make_frame_messages(images, rate))

    monkeypatch.chdir(tmp_path)
    shutil.copy(scenarios.get_model_path("camera"), "robot.neophobe")
    write_walk("today.mcap", [0] * 80 + [3] * 5, rate=2)
    write_walk("annex.mcap", [1] * 10)
    write_walk("good_but_not_learned/monday.mcap", [0] * 40)
    for name in ("logs/arm7_monday.mcap", "runs/monday.mcap", "black_box/20270102T071500Z-hazard.mcap"):
        write_walk(name, [0] * 20 + [3] * 10)
    Path("labels.csv").write_text("recording,start,end,label\nmonday,0,2,normal\nmonday,2,3,cable\n")
    for name, room in (("normal", 0), ("cable", 3)):
        write_images(Path("test", name), [scenarios.render_view(room, step) for step in range(10)])


def test_both_released_manuals_are_tested():
    assert len(RELEASED_MANUALS) == 2


@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("tests/fixtures/*/manual/*.md"))],
    ids=get_page_id,
)
def test_every_command_and_option_exists(page):
    commands = typer.main.get_command(app).commands
    for name, *arguments in parse_commands(extract_code(page)):
        commands[name].make_context(name, arguments)


@pytest.mark.extended
@pytest.mark.parametrize(
    "code", [*list_editions("first-steps.md", "sh"), *list_editions("thresholds.md", "sh")]
)
def test_introductory_commands_run(code, project_directory, command):
    Path("robot.neophobe").unlink()
    for name, *arguments in parse_commands(code):
        result = command(name, *arguments)
        assert result.returncode == (1 if name == "check" else 0), (name, arguments, result.stderr)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["teaching.md", "reports.md", "fleet.md", "evaluation.md", "live.md"])
def test_first_release_commands_run(name, directory_with_places):
    """Commands that wait for a robot, a cluster or a user have separate tests."""
    if name == "teaching.md":
        Path("labels.csv").unlink()  # this page exports that file, and never over a user's own
    for arguments in parse_commands(extract_code(scenarios.FORMAT1 / "manual" / name)):
        is_interactive = arguments[0] == "review" and "--export" not in arguments
        if "ros2:" in arguments or "--cluster" in arguments or is_interactive:
            continue
        result = run_command(*arguments)
        assert result.exit_code == (1 if arguments[0] == "check" else 0), (arguments, result.output)


def test_released_audit_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = scenarios.FORMAT2 / "manual/learning.md"
    for seed in range(5):
        write_table(tmp_path / "good" / f"run{seed}.csv", *simulate_motion(seed))
    (arguments,) = parse_commands(extract_code(page, "sh"))
    assert run_command(*arguments).exit_code == 0
    times, values = simulate_motion(9)
    values[150:250, 2] += 15
    write_table(tmp_path / "good/pushed.csv", times, values)
    exec(extract_code(page, "python"), {"neophobe": neophobe})
    assert capsys.readouterr().out.startswith("pushed outlier")


@pytest.mark.extended
@pytest.mark.parametrize("code", list_editions("python.md", "python"))
def test_python_api_examples_run(code, project_directory, capsys):
    exec(code, {})
    assert "the view is dark or blinded" in capsys.readouterr().out


@pytest.mark.parametrize("code", list_editions("teaching.md", "python"))
def test_teaching_examples_run(code, project_directory):
    exec(code, namespace := {})
    assert len(namespace["model"].lessons) == 1


@pytest.mark.parametrize("code", list_editions("inputs.md", "python"))
def test_reading_examples_run(code, project_directory):
    message = serialize_message(JOINT_STATE, {"name": ["elbow"], "effort": [3.5]})
    exec(code, namespace := {"time": 0.0, "cdr_bytes": message})
    samples = namespace["samples"]
    assert samples.values.shape == (len(samples.times), len(samples.channels))
    assert namespace["frame"].rgb.ndim == 3
    (decoded,) = namespace["decoder"].samples([(0.0, message)])
    assert (list(decoded.channels), decoded.values.tolist()) == (["/joint_states/elbow/effort"], [[3.5]])


def test_released_reader_example_reads_a_file(project_directory):
    code = extract_code(scenarios.FORMAT2 / "manual/inputs.md", "python")
    exec(code[code.index("import numpy") :], namespace := {})
    Path("scale.loads").write_text("10 1.5\n11 2.5\n")
    (batch,) = namespace["Loads"](Path("scale.loads"), ReadOptions()).batches(["scale"])
    assert (batch.samples[0].times.tolist(), batch.samples[0].values.tolist()) == ([0, 1], [[1.5], [2.5]])


@pytest.mark.parametrize("code", list_editions("live.md", "python"))
def test_control_loop_example_stops_on_a_dark_frame(code, project_directory):
    stop_calls, dark_image = [], np.zeros((48, 64, 3), np.uint8)
    exec(
        code, {"neophobe": neophobe, "rgb": dark_image, "time": 0.0, "stop": lambda: stop_calls.append(True)}
    )
    assert stop_calls


@pytest.mark.extended
def test_episode_tutorial_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs/episodes.md"
    write_episodes(Path("demonstrations"), range(24), "episode_")
    write_episodes(Path("demonstrations"), [24], "episode_", failure="idle")
    write_episodes(Path("stalled_runs"), [30, 31], failure="stalled")
    write_episodes(Path("rollouts"), [40], failure="stalled")
    commands = parse_commands(extract_code(page, "sh"))
    assert [run_command(*arguments).exit_code for arguments in commands] == [1, 0, 0, 1]
    namespace = {
        "robot_samples": [(time, row) for time, *row in simulate_episode(41, "aborted").rows()],
        "good_arrays": [simulate_episode(seed).drop("time") for seed in range(24)],
        "new_arrays": [simulate_episode(42, "idle").drop("time")],
    }
    exec(extract_code(page, "python"), namespace)
    output = capsys.readouterr().out
    assert output.startswith("rejected") and output.endswith("[-1]\n")
    assert namespace["table"]["hazard"].to_list() == ["stalled"]


def test_every_link_leads_to_a_page_and_a_heading():
    broken_links = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor and target.exists() else []
            anchors = ["", *(re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings)]
            if not target.exists() or anchor not in anchors:
                broken_links.append((page.name, name, anchor))
    assert not broken_links
