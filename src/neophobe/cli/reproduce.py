"""`neophobe reproduce`."""

from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from neophobe.cli import options as shared
from neophobe.cli.evaluate import report_findings, require_writable_output
from neophobe.cli.terminal import show_progress


class Paper(str, Enum):
    hazards = "hazards"
    places = "places"
    telemetry = "telemetry"


def reproduce(
    paper: Annotated[Paper, typer.Argument(metavar="PAPER", help="hazards, places or telemetry.")],
    directory: Annotated[Path, typer.Argument(metavar="DIRECTORY", help="The unpacked data set.")],
    output: Annotated[
        Path,
        typer.Option("-o", "--output", metavar="DIR", help="Directory for figures.json, tables and plots."),
    ],
    default: Annotated[bool, typer.Option("--default", help="Also run neophobe's default detector.")] = False,
    no_sweeps: Annotated[
        bool, typer.Option("--no-sweeps", help="Skip the parameter sweeps, which train more models.")
    ] = False,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A setting of the paper's method.")
    ] = None,
    threads: shared.Threads = None,
) -> None:
    """Run a paper's experiments on its data set."""
    from neophobe.evaluation.reproduce.job import Reproduction

    require_writable_output(output)
    overrides = dict(shared.parse_pairs("--set KEY=VALUE", settings))
    experiments = import_module(f"neophobe.evaluation.reproduce.{paper.value}")
    with show_progress() as progress:
        for findings in experiments.reproduce(
            Reproduction(directory, overrides, default, not no_sweeps, threads, progress)
        ):
            findings.write(output)  # after each experiment, in case of an interruption
    report_findings(findings, output)
