"""`neophobe demo`."""

from pathlib import Path
from typing import Annotated

import typer

from neophobe.cli.terminal import print_line, print_table, show_progress

TRAINING_RUN_COUNT = 3
FAULT_DESCRIPTIONS = {  # by the fault's label: its description, and the detectors that should find it
    "obstacle": ("a crate on the floor", "hazard", "range"),
    "mist": ("mist", "hazard"),
    "joint fault": ("extra friction in the elbow", "signals"),
    "tiles": ("an unknown place", "place"),
}


def demo(
    output: Annotated[
        Path,
        typer.Option("-o", "--output", metavar="DIR", help="Directory for recordings, model and results."),
    ] = Path("neophobe-demo"),
) -> None:
    """Simulate a robot, learn from its normal runs, and check a faulty run."""
    from neophobe.cli.check import print_summary
    from neophobe.cli.inspect import print_model
    from neophobe.demo.runs import FAULTS, FAULTY_SCRIPT, NORMAL_SCRIPT, TYPES, write_run
    from neophobe.engine.batch import CheckOptions
    from neophobe.model import learn, load
    from neophobe.results.directory import check_into_directory, require_writable_result
    from neophobe.support import outputs
    from neophobe.support.atomic import write_atomic

    print_line("All data here is simulated: a camera and a lidar in a tunnel, and an arm repeating a move.\n")
    training_paths = [output / "good" / f"run{index + 1}.mcap" for index in range(TRAINING_RUN_COUNT)]
    test_path = output / "today.mcap"
    labels, model_file = output / "places.csv", output / "robot.neophobe"
    result_directory = output / "results" / test_path.stem
    for path in (*training_paths, test_path):
        outputs.DEMO_BAG.require_writable(path)
    outputs.DEMO_LABELS.require_writable(labels)
    # A model without the demo's labels beside it was learned from real data.
    demo_model = outputs.OutputKind(
        "a demo model", lambda path: labels.exists() and outputs.MODEL.matches(path)
    )
    demo_model.require_writable(model_file)
    require_writable_result(result_directory, ["report"])
    with show_progress() as progress:
        for seed, path in enumerate([*training_paths, test_path]):
            progress("Simulating runs", seed / (TRAINING_RUN_COUNT + 1))
            write_run(path, FAULTY_SCRIPT if path == test_path else NORMAL_SCRIPT, seed, list(TYPES))
        rows = [
            f"{path.stem},{segment.start},{segment.end},{segment.label} tunnel\n"
            for path in training_paths
            for segment in NORMAL_SCRIPT
        ]
        write_atomic(labels, outputs.DEMO_LABELS, "".join(["recording,start,end,label\n", *rows]).encode())
        learn(training_paths, place_labels=labels, progress=progress).save(model_file)
    print_line(f"$ neophobe learn {output / 'good'} --place-labels {labels} -o {model_file}", "cyan")
    model = load(model_file)
    print_model(model)

    print_line(f"\n$ neophobe check {model_file} {test_path} -o {result_directory.parent}", "cyan")
    with show_progress() as progress:
        summary = check_into_directory(result_directory, model, test_path, CheckOptions(), progress=progress)
    print_summary(summary, result_directory)

    print_line("\nSimulated faults", "bold")
    fault_rows = []
    for fault, detector in ((f, name) for f in FAULTS for name in FAULT_DESCRIPTIONS[f.label][1:]):
        description = FAULT_DESCRIPTIONS[fault.label][0]
        delays = [
            event.start - fault.start
            for event in summary.events
            if event.detector == detector and fault.start <= event.start < fault.end
        ]
        detection = f"by {detector}, after {delays[0]:.1f} s" if delays else "MISSED"
        fault_rows.append((f"{fault.start:g} to {fault.end:g}", description, detection))
    print_table(["seconds", "fault", "detected"], fault_rows)
    print_line(f"\nOpen {result_directory / 'report.html'} for the report on this simulated data.")
