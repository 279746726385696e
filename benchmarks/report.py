"""Measures the report's overhead in `check`, and a one-hour report with 500 events. All data is simulated.

Each figure is the best of three runs of the real command, with and without --no-report in turn.
"""

import shutil
import tempfile
import time
from pathlib import Path

from measurement import describe_processor, measure_command

import neophobe
from neophobe.demo.runs import FAULTY_SCRIPT, JOINT_STATES, NORMAL_SCRIPT, Segment, write_run
from neophobe.results.directory import read_summary

REPEATS = 3
HOUR_SCRIPT = [
    Segment(0, 3600, "rock"),
    *(Segment(7.2 * n + 3, 7.2 * n + 5, "joint fault") for n in range(500)),
]


def measure_report_overhead(name, directory, script, **simulation):
    good = [directory / f"good{seed}.mcap" for seed in range(3)]
    for seed, path in enumerate(good):
        write_run(path, NORMAL_SCRIPT, seed, **simulation)
    write_run(recording := directory / "run.mcap", script, 7, **simulation)
    neophobe.learn(good).save(model := directory / "model.neophobe")
    durations = [
        [
            measure_command("check", model, recording, "-o", directory / "out", "--again", *arguments)[0]
            for arguments in (["--no-report"], [])
        ]
        for _ in range(REPEATS)
    ]
    baseline_s, report_s = map(min, zip(*durations, strict=True))
    report = directory / "out/run/report.html"
    print(
        f"{name}: {len(read_summary(report.parent).events)} events, {baseline_s:.2f} s without the report "
        f"and {report_s:.2f} s with it ({report_s / baseline_s - 1:+.0%}), "
        f"{report.stat().st_size / 1e6:.1f} MB"
    )
    return report


def measure_page(report):
    if not (chromium := shutil.which("chromium")):
        return print("Chromium is not on the PATH, so the page is not timed.")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        start_time = time.perf_counter()
        page.goto(report.as_uri())
        page.wait_for_selector("canvas[data-to]")
        load_s = time.perf_counter() - start_time
        draw_ms = page.evaluate(
            """() => { const start = performance.now();
            for (let i = 0; i < 20; i++) document.querySelector("[data-action=reset]").click();
            return (performance.now() - start) / 20; }"""
        )
    print(f"That report opens in {load_s:.2f} s, and draws the whole timeline in {draw_ms:.0f} ms.")


if __name__ == "__main__":
    print(describe_processor())
    with tempfile.TemporaryDirectory() as temporary:
        measure_report_overhead("The demo's run, camera and joints", Path(temporary, "demo"), FAULTY_SCRIPT)
        measure_page(
            measure_report_overhead(
                "An hour of joints", Path(temporary, "hour"), HOUR_SCRIPT, topics=[JOINT_STATES]
            )
        )
