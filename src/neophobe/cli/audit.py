"""`neophobe audit`."""

from pathlib import Path
from typing import Annotated

import typer

from neophobe.cli import options as shared
from neophobe.cli.terminal import (
    EXIT_ERROR,
    EXIT_EVENTS,
    EXIT_NORMAL,
    print_line,
    print_table,
    print_warnings,
    show_progress,
)
from neophobe.support.formatting import format_count

MAX_ROWS_SHOWN = 20


def audit(
    recordings: Annotated[
        list[str],
        typer.Argument(metavar="RECORDING", help="Recordings or directories, as paths or addresses."),
    ],
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="DIR", help="Directory for audit.csv and audit.html.")
    ],
    streams: shared.Streams = None,
    ignore: shared.Ignore = None,
    mask: shared.Masks = None,
    *,
    common: shared.CheckArguments,
) -> None:
    """Find outliers among recordings, without a model or labels."""
    import neophobe
    from neophobe.recordings.remote import parse_path

    with show_progress() as progress:
        report = neophobe.audit(
            list(map(parse_path, recordings)),
            output,
            streams=streams or (),
            ignore=ignore or (),
            masks=shared.parse_masks(mask),
            progress=progress,
            **common.to_keywords(),
        )
    flagged = report.odd
    if flagged:
        rows = [
            (row.recording, row.verdict, "" if row.score is None else f"{row.score:.2f}", row.why)
            for row in flagged[:MAX_ROWS_SHOWN]
        ]
        print_table(["recording", "verdict", "score", "explanation"], rows)
    print_warnings(report.warnings)
    print_line(
        f"{format_count(len(report.recordings), 'recording')}: {len(flagged) or 'none'} flagged. "
        f"Ranking in {output / 'audit.html'}",
        "bold red" if flagged else "bold green",
    )
    has_error = any(row.verdict == "error" for row in flagged)
    raise typer.Exit(EXIT_ERROR if has_error else EXIT_EVENTS if flagged else EXIT_NORMAL)
