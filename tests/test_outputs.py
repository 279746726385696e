"""No command replaces or deletes a file that is not an earlier output of the same kind."""

import zipfile

import pytest
from joints import EFFORT, get_joint_model, run_command, save_joint_model, write_joint
from PIL import Image
from review_setup import check_and_review, create_review, get_event_at

from neophobe.errors import NeophobeError

USER_FILES = {
    ".csv": "recording,start,end,label\nrun,0.0,2.0,normal\nrun,2.0,3.0,collision\n",
    ".html": "<!doctype html><title>Notes on neophobe</title>",
    ".json": '{"warnings": []}',
    ".md": "## Results\n\n| a |\n| --- |\n| 1 |\n",
}


def write_user_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(USER_FILES.get(path.suffix, "the user's data"))
    return path


def assert_refused(path, *arguments):
    expected = path.read_bytes()
    with pytest.raises(NeophobeError, match="not overwritten") as error:
        run_command(*arguments)
    assert path.name in str(error.value)
    assert path.read_bytes() == expected


def test_export_refuses_model_recording_results_and_hand_written_labels(tmp_path):
    model, table, reviewer = create_review(tmp_path, at2="real")
    labels = write_user_file(tmp_path / "labels.csv")
    for path in (model, table, reviewer.decisions_path, tmp_path / "out/run/scores.csv", labels):
        assert_refused(path, "review", model, tmp_path / "out", "--export", path)


def test_export_replaces_earlier_export_until_it_is_edited(tmp_path):
    model, _, _ = create_review(tmp_path, at2="real")
    labels = tmp_path / "labels.csv"
    run_command("review", model, tmp_path / "out", "--export", labels)
    check_and_review(
        model, write_joint(tmp_path / "next.csv", faults=[(5, 6, EFFORT, 1.0)]), tmp_path / "next"
    )
    arguments = "review", model, tmp_path / "next", "--export", labels
    run_command(*arguments)
    assert "\nnext," in labels.read_text() and "\nrun," not in labels.read_text()
    labels.write_text(labels.read_text().replace("unsure", "collision"))
    assert_refused(labels, *arguments)


def test_export_replaces_export_of_released_version(tmp_path):
    model, _, reviewer = create_review(tmp_path, at2="real")
    (labels := tmp_path / "labels.csv").write_bytes(reviewer.serialize_labels())  # with no digest beside it
    reviewer.set_verdict([get_event_at(reviewer, 7)], "real", "brownout")
    run_command("review", model, tmp_path / "out", "--export", labels)
    assert "brownout" in labels.read_text()


def test_model_replaces_only_a_model(tmp_path):
    table = write_joint(tmp_path / "run.csv")
    with zipfile.ZipFile(tmp_path / "logs.zip", "w") as archive:
        archive.write(table, "run.csv")
    (link := tmp_path / "link.neophobe").symlink_to(table)
    for path in (table, tmp_path / "logs.zip", link):
        assert_refused(path, "learn", tmp_path / "absent.csv", "-o", path)  # before it reads a recording
        with pytest.raises(NeophobeError, match="not overwritten"):
            get_joint_model().save(path)
    model = save_joint_model(tmp_path)
    expected = model.read_bytes()
    model.write_bytes(bytes(1000))  # a damaged model
    assert save_joint_model(tmp_path).stat().st_size == len(expected)
    get_joint_model().save(model.rename(tmp_path / "model.bin"))


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *(("check", name) for name in ("index.html", "summary.csv", "trend.csv")),
        *(("audit", name) for name in ("audit.html", "audit.csv")),
        *(("eval", name) for name in ("figures.json", "tables.md", "roc.svg", "examples.jpg")),
        *(("reproduce", name) for name in ("figures.json", "figure4a.svg")),
        *(("demo", name) for name in ("good/run1.mcap", "today.mcap", "places.csv", "robot.neophobe")),
        ("demo", "results/today/report.html"),
    ],
)
def test_command_refuses_user_file_in_output_directory_before_writing(tmp_path, command, name):
    model, table = save_joint_model(tmp_path), write_joint(tmp_path / "run.csv")
    arguments = {
        "check": [model, table],
        "audit": [table],
        "eval": [model, table, "--inject"],
        "reproduce": ["telemetry", tmp_path],
        "demo": [],
    }[command]
    path = write_user_file(tmp_path / "out" / name)
    assert_refused(path, command, *arguments, "-o", tmp_path / "out")
    assert [file for file in (tmp_path / "out").rglob("*") if file.is_file()] == [path]


def test_demo_refuses_model_learned_from_real_data(tmp_path):
    get_joint_model().save(tmp_path / "robot.neophobe")
    assert_refused(tmp_path / "robot.neophobe", "demo", "-o", tmp_path)


@pytest.mark.parametrize("name", ["scores.csv", "events.json", "report.html", "neophobe.mcap", "video.mp4"])
def test_check_uses_another_directory_if_user_file_has_result_name(tmp_path, name):
    path = write_user_file(tmp_path / "out/run" / name)
    expected = path.read_bytes()
    run_command(
        "check", save_joint_model(tmp_path), write_joint(tmp_path / "run.csv"), "-o", tmp_path / "out"
    )
    assert path.read_bytes() == expected
    assert (tmp_path / "out/run-2/report.html").is_file()


def test_second_check_keeps_user_files_added_to_result(tmp_path):
    arguments = "check", save_joint_model(tmp_path), write_joint(tmp_path / "run.csv"), "-o", tmp_path / "out"
    run_command(*arguments, "--mcap")
    video, page = (write_user_file(tmp_path / "out/run" / name) for name in ("video.mp4", "report.html"))
    assert "not overwritten" in run_command(*arguments, "--again").output
    assert run_command(*arguments, "--again", "--no-report").exit_code == 0
    assert {file.name for file in video.parent.iterdir()} == {
        "scores.csv",
        "events.json",
        video.name,
        page.name,
    }
    assert page.read_text() == USER_FILES[".html"]


def test_eval_replaces_its_earlier_output(tmp_path):
    model, table = save_joint_model(tmp_path), write_joint(tmp_path / "run.csv", faults=[(2, 3, EFFORT, 1.0)])
    arguments = "eval", model, table, "--labels", write_user_file(tmp_path / "labels.csv"), "-o", tmp_path
    assert [run_command(*arguments).exit_code for _ in range(2)] == [0, 0]
    assert (tmp_path / "roc.svg").is_file()
    Image.new("RGB", (64, 64), "navy").save(tmp_path / "examples.jpg")
    assert_refused(tmp_path / "examples.jpg", *arguments)
