"""Runs the example of docs/operations.md on simulated joints."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
from joints import EFFORT, VOLTS, run_command, write_joint
from review_setup import get_event_at, save_all_lessons
from test_docs import ROOT, extract_code, parse_commands

from neophobe.review.reviewer import Reviewer

pytestmark = pytest.mark.extended


def test_week_with_a_fleet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in range(6):
        write_joint(Path(f"commissioning/run{seed}.csv"), seed=seed)
    write_joint(Path("commissioning/pushed.csv"), seed=6, faults=[(3, 5, EFFORT, 2)])
    write_joint(
        Path("logs/arm1/tuesday.csv"), seed=7, faults=[(2, 3, VOLTS, 1), (7, 8, EFFORT, 2)], seconds=12
    )
    write_joint(Path("logs/arm2/tuesday.csv"), seed=8)
    write_joint(Path("good/tuesday.csv"), seed=8)
    commands = parse_commands(extract_code(ROOT / "docs/operations.md", "sh"))
    audit, learn, watch, check, review, relearn, gate = commands
    assert [run_command(*arguments).exit_code for arguments in (audit, learn, check)] == [1, 0, 1]

    reviewer = Reviewer(*map(Path, review[1:]))
    reviewer.set_verdict([get_event_at(reviewer, 2)], "harmless")
    reviewer.set_verdict([get_event_at(reviewer, 7)], "real", "collision")
    save_all_lessons(reviewer)
    assert "Carried over 2 lessons" in run_command(*relearn).output
    assert run_command(*gate).exit_code == 0

    # A replay stands in for the robot. The model is replaced after the first fault.
    write_joint(Path("live.csv"), seed=9, faults=[(1, 2, EFFORT, 2), (10, 11, EFFORT, 2)], seconds=12)
    next_id = hashlib.sha256(Path("next.neophobe").read_bytes()).hexdigest()[:12]
    arguments = [sys.executable, "-m", "neophobe", *watch[:2], "live.csv", "--no-drops"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        first_event = json.loads(process.stdout.readline())
        Path("next.neophobe").replace("robot.neophobe")
        last_event = json.loads(process.stdout.readlines()[-1])
    assert first_event["model"] != next_id == last_event["model"]
    assert last_event["facts"]["hazard"] == "collision"
