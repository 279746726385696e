"""`neophobe tune`."""

from typing import Annotated

import typer

from neophobe.cli import options as shared
from neophobe.cli.terminal import print_line


def tune(
    model: shared.ModelFile,
    false_alarms: Annotated[
        str, typer.Option(metavar="RATE", help="The new false-alarm budget, such as 2/day.")
    ],
) -> None:
    """Change a model's false-alarm budget, without learning again."""
    from neophobe.cli.inspect import print_model
    from neophobe.model import update_model_file

    print_model(update_model_file(model, lambda saved_model: saved_model.with_budget(false_alarms)))
    print_line(f"Saved {model}.", "bold green")
