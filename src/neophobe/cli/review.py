"""`neophobe review`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from neophobe.cli import options as shared
from neophobe.cli.terminal import print_line, print_warning
from neophobe.support.formatting import format_count, format_list


def review(
    model: shared.ModelFile,
    results: Annotated[Path, typer.Argument(metavar="DIR", help="The output directory of `check`.")],
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="The local port. [default: any free port]")
    ] = 0,
    no_browser: Annotated[
        bool, typer.Option("--no-browser", help="Print the URL without opening a browser.")
    ] = False,
    export: Annotated[
        Path | None, typer.Option(metavar="CSV", help="Write the decisions as a labels CSV and exit.")
    ] = None,
) -> None:
    """Mark events as harmless or real in a browser, and teach the model."""
    from neophobe.review.reviewer import Reviewer
    from neophobe.review.server import HOST, create_server

    reviewer = Reviewer(model, results)
    if stale_names := reviewer.list_stale_results():
        print_warning(
            f"Checked with a different model or budget: {format_list(stale_names)}. "
            "Run `check` again to see the events of this model."
        )
    if export:
        decisions = reviewer.list_decisions()
        reviewer.export_labels(export)
        return print_line(
            f"Wrote the labels of {format_count(len(decisions), 'decision')} to {export}.", "bold green"
        )
    reviewer.register()
    server = create_server(reviewer, port)
    url = f"http://{HOST}:{server.port}/"
    events = format_count(len(reviewer.results.events), "event")
    groups = format_count(len(reviewer.results.groups), "group")
    print_line(f"Review {events} in {groups} at {url}", "bold")
    print_line(f"Each decision is saved to {reviewer.decisions_path}. Press Ctrl-C to stop.")
    if incomplete_names := reviewer.results.incomplete_names:
        print_warning(f"Not fully scored: {format_list(incomplete_names)}.")
    if sys.stdout.isatty() and not no_browser:
        typer.launch(url)
    server.serve_forever()
