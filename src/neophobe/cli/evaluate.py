"""`neophobe eval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from neophobe.cli import options as shared
from neophobe.cli.terminal import (
    EXIT_EVENTS,
    EXIT_NORMAL,
    print_line,
    print_table,
    print_warnings,
    show_progress,
)
from neophobe.errors import NeophobeError

if TYPE_CHECKING:
    from neophobe.evaluation.findings import EvaluationReport

Output = Annotated[
    Path | None,
    typer.Option("-o", "--output", metavar="DIR", help="Directory for figures.json, tables and plots."),
]


def evaluate(
    model: shared.ModelFile,
    recordings: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="RECORDING",
            help="Recordings that the model has not learned. If the first is a model, compare the two.",
        ),
    ] = None,
    labels: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="A labels CSV, or a directory with a subdirectory per class."),
    ] = None,
    inject: Annotated[
        bool, typer.Option("--inject", help="Inject simulated faults into normal recordings.")
    ] = False,
    output: Output = None,
    fault: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Inject only these faults.")] = None,
    trials: Annotated[
        int, typer.Option(min=1, max=1000, metavar="N", help="Trials per fault and magnitude.")
    ] = 40,
    false_alarms: shared.Budget = None,
    *,
    common: shared.CheckArguments,
) -> None:
    """Measure a model against labeled or injected faults, or test if a second model is safe to deploy."""
    from neophobe.evaluation import injection, labeled
    from neophobe.persistence.model_file import is_model

    if recordings and is_model(recordings[0]):
        from neophobe.review.comparison import compare_models

        if inject or fault:
            raise NeophobeError("--inject takes one model. The faults are seeded, so run it once for each.")
        require_writable_output(output)
        paths = model, recordings[0]
        models = [shared.load_model(path, false_alarms) for path in paths]
        with show_progress() as progress:
            findings = compare_models(
                paths, models, recordings[1:], labels, common.to_check_options(model=models[1]), progress
            )
        report_findings(findings, output)
        reasons = findings.figures["reasons"]
        verdict = f"{paths[1]} is {'NOT safe' if reasons else 'safe'} to deploy"
        summary = " ".join(reasons) or findings.figures["summary"]
        print_line(f"{verdict}. {summary}", "bold red" if reasons else "bold green")
        raise typer.Exit(EXIT_EVENTS if reasons else EXIT_NORMAL)
    if inject == (labels is not None):
        raise NeophobeError("Give either --labels PATH or, for recordings without faults, --inject.")
    if fault and not inject:
        raise NeophobeError("--fault requires --inject.")
    if not recordings and not (labels and labels.is_dir()):
        raise NeophobeError("Give at least one recording to evaluate on.")
    require_writable_output(output)
    loaded_model = shared.load_model(model, false_alarms)
    options = common.to_check_options(model=loaded_model)
    with show_progress() as progress:
        if labels is None:
            findings = injection.inject_faults(
                loaded_model, recordings or (), options, fault or (), trials, progress
            )
        else:
            findings = labeled.evaluate(loaded_model, recordings or (), labels, options, progress)
    report_findings(findings, output)


def require_writable_output(output: Path | None) -> None:
    from neophobe.evaluation.findings import require_writable_findings

    if output is not None:
        require_writable_findings(output)


def report_findings(findings: "EvaluationReport", output: Path | None) -> None:
    """Print the tables and warnings, and write all files to `output` if it is given."""
    for table in findings.tables:
        print_line(table.title, "bold")
        print_table(table.header, table.rows)
        print_line(f"  {table.note}\n" if table.note else "", "dim")
    print_warnings(dict.fromkeys(findings.warnings))
    if output is not None:
        findings.write(output)
        print_line(f"Figures, tables and plots are in {output}", "bold green")
