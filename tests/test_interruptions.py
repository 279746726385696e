"""A kill, a full disk or a read-only directory loses no output, and leaves no partial output."""

import os
import resource
import shutil
import subprocess
import sys

import pytest
from joints import EFFORT, read_output_files, run_command, save_joint_model, write_joint

NEOPHOBE = [sys.executable, "-m", "neophobe"]


@pytest.fixture(params=["learn", "check"])
def arguments(request, tmp_path, monkeypatch):
    """The arguments of a command that has already written to `out`, and whose recording has since grown."""
    monkeypatch.chdir(tmp_path)
    write_joint(tmp_path / "run.csv", seconds=4)
    command_line = {
        "learn": ["learn", "run.csv", "-o", "out/robot.neophobe"],
        "check": ["check", save_joint_model(tmp_path), "run.csv", "-o", "out"],
    }[request.param]
    assert run_command(*command_line).exit_code < 2
    write_joint(tmp_path / "run.csv", faults=[(4, 5, EFFORT, 2.0)], seconds=200)
    return command_line


def assert_write_error(command_line, reason, **options):
    process_result = subprocess.run(command_line, capture_output=True, text=True, **options)
    (message,) = process_result.stderr.splitlines()
    assert process_result.returncode == 2 and message.startswith("Error: Cannot write") and reason in message


def can_run(command_line):
    return shutil.which(command_line[0]) and not subprocess.run(command_line, capture_output=True).returncode


def test_kill_during_a_write_keeps_the_earlier_output(arguments, tmp_path):
    before = read_output_files(tmp_path / "out")
    script = (
        "import os; os.fsync = lambda file: os.kill(os.getpid(), 9); from neophobe.cli import main; main()"
    )
    assert subprocess.run([sys.executable, "-c", script, *arguments]).returncode == -9
    assert {
        name: file for name, file in read_output_files(tmp_path / "out").items() if name[0] != "."
    } == before
    for staging_path in (tmp_path / "out").glob(".*"):
        os.utime(staging_path, (0, 0))  # old enough to be deleted as stale
    assert run_command(*arguments).exit_code < 2
    after = read_output_files(tmp_path / "out")
    assert after.keys() == before.keys() and after != before


def test_file_size_limit_keeps_the_earlier_output(arguments, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    before = read_output_files(tmp_path / "out")
    assert_write_error([*NEOPHOBE, *arguments], "File too large", preexec_fn=limit_file_size)
    assert read_output_files(tmp_path / "out") == before


@pytest.mark.parametrize("full", [True, False])
def test_full_or_read_only_disk_keeps_the_earlier_output(arguments, tmp_path, full):
    before = read_output_files(tmp_path / "out")
    (tmp_path / "out").rename("before")
    (tmp_path / "out").mkdir()
    shell = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    option = f"size={sum(map(len, before.values())) + 50_000}" if full else "ro"
    mount = f"mount -t tmpfs none out && cp -r before/. out && mount -o remount,{option} out"
    if not can_run([*shell, mount]):
        pytest.skip("this machine lets no process mount a disk of its own")
    script = f'{mount} && "$@"; status=$?; cp -r out after; exit $status'
    assert_write_error(
        [*shell, script, "sh", *NEOPHOBE, *arguments], "No space left" if full else "not a writable directory"
    )
    assert read_output_files(tmp_path / "after") == before


def test_directory_without_write_permission_keeps_the_earlier_output(arguments, tmp_path):
    unprivileged_prefix = ["unshare", "--user"] if os.geteuid() == 0 else []  # root ignores permissions
    if not can_run([*unprivileged_prefix, "true"]):
        pytest.skip("root cannot give up its rights here")
    before = read_output_files(tmp_path / "out")
    for directory in {(tmp_path / "out" / name).parent for name in before}:
        directory.chmod(0o555)
    assert_write_error([*unprivileged_prefix, *NEOPHOBE, *arguments], "out")
    assert read_output_files(tmp_path / "out") == before
