"""Selects a test suite by markers, and fails tests that skip in CI for lack of a program or a package.

A test is in the suite `extended` or `ros` if it has that marker, and otherwise in `quick`.
Without `--suite`, pytest runs every test that it is given.
"""

import os
import platform
import re

import pytest

MARKED_SUITES = ["ros", "extended"]
NO_REAL_DATA = "the real recordings in ../shared are absent"
# The skip reasons that no installation would remove.
ALLOWED_SKIP_REASONS = [
    NO_REAL_DATA,
    "there is a GPU",
    "this Polars cannot write extension types",  # the lowest supported one
    "this machine lets no process mount a disk of its own",
    "root cannot give up its rights here",
    *(["needs qemu-x86_64"] if platform.machine() != "x86_64" else []),
]


def get_suite(item):
    return next((suite for suite in MARKED_SUITES if item.get_closest_marker(suite)), "quick")


def pytest_addoption(parser):
    parser.addoption("--suite", choices=["quick", *MARKED_SUITES], help="run only this suite's tests")


def pytest_ignore_collect(collection_path, config):
    """Do not import a module whose `pytestmark` names another suite: its packages may be missing."""
    if (selected := config.getoption("suite")) and collection_path.suffix == ".py":
        pattern = rf"^pytestmark = \[?\s*pytest\.mark\.({'|'.join(MARKED_SUITES)})\b"
        if (match := re.search(pattern, collection_path.read_text(), re.MULTILINE)) and match[1] != selected:
            return True


def pytest_collection_modifyitems(config, items):
    if selected := config.getoption("suite"):
        config.hook.pytest_deselected(items=[item for item in items if get_suite(item) != selected])
        items[:] = [item for item in items if get_suite(item) == selected]


def fail_if_skipped(report):
    if os.environ.get("NEOPHOBE_REQUIRE_PEERS") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in ALLOWED_SKIP_REASONS:
            report.outcome = "failed"
            report.longrepr = f"NEOPHOBE_REQUIRE_PEERS is set, so the test may not skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))
