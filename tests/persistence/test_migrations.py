"""Models and decisions that commits 84bbee8 (format 1) and da509de (format 2) saved keep their results."""

import json
import shutil

import pytest
from fixtures import scenarios
from fixtures.scenarios import (
    FORMAT1,
    FORMAT2,
    MODEL_PATHS,
    SCENARIOS,
    STRICT_BUDGET,
    get_model_path,
    summarize_check,
    summarize_lessons,
)
from joints import run_command

import neophobe
from neophobe.review.reviewer import Reviewer

# The verdict, name, "taught" and "pending" of each decision in both fixtures.
EXPECTED_DECISIONS = [
    ("harmless", "", True, False),
    ("real", "leak", True, False),
    ("real", "blockage", False, True),
    ("real", "", False, False),
]


def format_test_id(path):
    return f"{path.parent.name}/{path.stem}"


EVERY_MODEL = pytest.mark.parametrize("path", MODEL_PATHS, ids=format_test_id)
TAUGHT_MODELS = pytest.mark.parametrize(
    "path", [path for path in MODEL_PATHS if SCENARIOS[path.stem][1]], ids=format_test_id
)


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenarios")
    return {name: write(directory / name) for name, write in scenarios.RECORDINGS.items()}


@pytest.fixture
def recording(recordings, path):
    return recordings[SCENARIOS[path.stem][0]]


@pytest.fixture
def model(path):
    return neophobe.load(path)


@pytest.fixture
def expected(path):
    return json.loads(path.with_suffix(".json").read_text())


def add_tolerance(score, detector):
    """The default encoder quantizes its tokens, and another CPU may round a few of them differently."""
    return pytest.approx(score, rel=1e-3, abs=0.01 if detector in ("hazard", "place") else 1e-4)


def assert_same_results(actual, expected):
    """Allow for one fix since format 1: an event's score now includes its onset, if that is higher."""
    for event, expected_event in zip(actual["events"], expected["events"], strict=True):
        score = add_tolerance(max(expected_event["score"], event["onset"]), expected_event["detector"])
        assert event == {**expected_event, "score": score, "onset": event["onset"]}
    assert actual["scores"].keys() == expected["scores"].keys()
    for title, rows in expected["scores"].items():
        assert actual["scores"][title] == {**rows, "score": add_tolerance(rows["score"], title.split()[0])}, (
            title
        )


@EVERY_MODEL
def test_scores_events_and_lessons_are_unchanged(model, recording, expected):
    assert summarize_lessons(model) == expected["lessons"]
    assert_same_results(summarize_check(model, recording), expected["saved"])


@EVERY_MODEL
def test_results_are_unchanged_after_saving_with_another_budget(model, recording, expected, tmp_path):
    model.with_budget(STRICT_BUDGET).save(tmp_path / "strict.neophobe")
    reloaded = neophobe.load(tmp_path / "strict.neophobe")
    assert summarize_lessons(reloaded) == expected["lessons"]
    assert_same_results(summarize_check(reloaded, recording), expected["strict"])


@EVERY_MODEL
def test_thresholds_are_unchanged_at_two_budgets(path, model, expected, tmp_path):
    model.with_budget(STRICT_BUDGET).save(strict_path := tmp_path / "strict.neophobe")
    for model_path, expected_thresholds in zip((path, strict_path), expected["thresholds"], strict=True):
        (description,) = json.loads(run_command("inspect", model_path, "--json").stdout)
        thresholds = [detector["threshold"] for detector in description["detectors"]]
        assert thresholds == pytest.approx(expected_thresholds, rel=1e-9)


@TAUGHT_MODELS
def test_undoing_each_lesson_gives_the_original_results(model, recording, expected):
    for expected_results in expected["undone"]:
        model = model.undo()
        assert_same_results(summarize_check(model, recording), expected_results)
    assert not model.lessons


@TAUGHT_MODELS
def test_further_lesson_gives_the_original_results(path, model, recording, expected, tmp_path):
    model.teach(recording, **SCENARIOS[path.stem][1]).save(tmp_path / "taught.neophobe")
    taught = neophobe.load(tmp_path / "taught.neophobe")
    assert summarize_lessons(taught)[:-1] == expected["lessons"]
    assert_same_results(summarize_check(taught, recording), expected["further"])
    assert_same_results(summarize_check(taught.undo(), recording), expected["saved"])


def test_format_1_model_gives_the_original_scores_in_a_monitor():
    model = neophobe.load(get_model_path("rover"))
    assert [entry.detector.name for entry in model.detectors] == ["hazard", "place", "signals"]
    assert [lesson.name for lesson in model.lessons] == ["", "jam", "jam"]
    monitor, frame_scores = model.monitor(), []
    for index in range(120):
        monitor.signals(scenarios.generate_rover_sample(index, index // 30 * 0.3), index / 100)
        if index % 20 == 19:
            image = scenarios.render_rover_view(index, (4, 9, 16, 30, 2, 50)[index // 20])
            frame_scores.append(monitor.frame(image, index / 100).scores)
    expected_scores = json.loads((FORMAT1 / "rover_monitor.json").read_text())
    for actual, expected in zip(frame_scores, expected_scores, strict=True):
        assert actual == pytest.approx(expected, abs=0.02)
        assert actual["signals"] == pytest.approx(expected["signals"], abs=0.001)


def load_review(directory, tmp_path):
    """Return the decisions of the review in `directory`, and its exported and its original label rows."""
    results, model_path = (
        shutil.copytree(directory / "results", tmp_path / "results"),
        get_model_path("pump", directory),
    )
    assert run_command("review", model_path, results, "--export", tmp_path / "labels.csv").exit_code == 0
    decisions = list(Reviewer(model_path, results).get_state()["decisions"].values())
    return decisions, *((parent / "labels.csv").read_text().splitlines() for parent in (tmp_path, directory))


def summarize_decisions(decisions):
    return [
        (decision["verdict"], decision["name"], decision["taught"], decision["pending"])
        for decision in decisions
    ]


def test_format_1_decisions_keep_their_events_lessons_and_labels(tmp_path):
    decisions, labels, original_labels = load_review(FORMAT1, tmp_path)
    assert summarize_decisions(decisions) == EXPECTED_DECISIONS
    assert set(original_labels) <= set(labels)
    # The export now also labels the time without events, and undecided events.
    assert {row.split(",")[-1] for row in set(labels) - set(original_labels)} == {"normal", "unsure"}


def test_format_2_decisions_keep_their_events_lessons_and_labels(tmp_path):
    decisions, labels, original_labels = load_review(FORMAT2, tmp_path)
    assert summarize_decisions(decisions) == EXPECTED_DECISIONS
    assert labels == original_labels
    regions = [decision["region"] for decision in decisions if decision["region"]]
    assert regions == [{"start": 171.0, "end": 184.0, "box": None, "at": None}]
