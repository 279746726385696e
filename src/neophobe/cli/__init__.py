"""The `neophobe` command. Each subcommand imports its heavy dependencies lazily, to keep startup fast."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from neophobe.cli import audit, check, demo, evaluate, inspect, learn, reproduce, review, teach, tune, watch
from neophobe.cli.options import expand_option_group
from neophobe.cli.terminal import EXIT_ERROR, print_error
from neophobe.errors import NeophobeError

app = typer.Typer(
    help="Learn what is normal from a robot's own recordings, and raise an explained alarm at anything else.",
    epilog="Exit status: 0 all normal, 1 events found or data not fully scored, 2 error.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.demo,
    "inspect": inspect.inspect,
    "learn": learn.learn,
    "check": check.check,
    "audit": audit.audit,
    "watch": watch.watch,
    "review": review.review,
    "teach": teach.teach,
    "tune": tune.tune,
    "eval": evaluate.evaluate,
    "reproduce": reproduce.reproduce,
}
for name, command in COMMANDS.items():
    app.command(name, short_help=command.__doc__)(expand_option_group(command))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"neophobe {version('neophobe')}")
        raise typer.Exit


@app.callback()
def _define_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command line, and report any exception as one line with exit status 2."""
    # Must precede the import of NumPy. The matrices are small, so BLAS threads only add contention.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # workers of --jobs inherit it
    atexit.register(gc.freeze)  # skips the slow final garbage collection
    for stream in (sys.stdout, sys.stderr):  # escape characters that the terminal cannot encode
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="neophobe")
    except (NeophobeError, OSError) as error:
        print_error(str(error))
        sys.exit(EXIT_ERROR)
    except Exception as error:  # Python's default status 1 would mean "events found"
        if os.environ.get("NEOPHOBE_DEBUG"):
            sys.excepthook(type(error), error, error.__traceback__)
        print_error(
            f"{type(error).__name__}: {error}. This is a bug in neophobe. NEOPHOBE_DEBUG=1 shows where."
        )
        sys.exit(EXIT_ERROR)
