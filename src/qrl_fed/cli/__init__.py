"""The `qrl-fed` command. Each subcommand imports its dependencies when it runs, so that `--help` is fast."""

import atexit
import gc
import io
import sys
from itertools import pairwise
from typing import Annotated

import click
import typer

from qrl_fed.cli import data, devices, experiment, score, segment, simulate
from qrl_fed.cli.help import patch_help_text
from qrl_fed.cli.signals import handle_signals
from qrl_fed.common.errors import InputError, RunFailedError

EXIT_RUN_FAILED = 1
EXIT_INVALID_INPUT = 2  # as for Click's usage errors

app = typer.Typer(
    help="Federated quantum reinforcement learning that cuts GPS trajectories into sub-trajectories.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command("simulate")(simulate.handle_simulate)
app.command("settings")(simulate.handle_settings)
app.command("server")(devices.handle_server)
app.command("client")(devices.handle_client)
app.command("data")(data.handle_data)
app.command("split")(data.handle_split)
app.add_typer(devices.fleet_app, name="fleet")
app.add_typer(experiment.app)
app.add_typer(segment.app)
app.command("score")(score.handle_score)
patch_help_text(app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"qrl-fed {version('qrl-fed')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def _reject_empty_arguments(arguments: list[str]) -> None:
    """Reject an empty argument. It is usually an unset shell variable, and as a path it means the working directory."""
    for previous_argument, argument in pairwise(["qrl-fed", *arguments]):
        if not argument:
            raise InputError(f"the argument after {previous_argument} is empty")


def main() -> None:
    """Run the command in `sys.argv`.

    Raises:
        SystemExit: With code 2 for invalid input or 1 for a failed run, after one line on stderr; with 128 plus the
            signal number after a signal; otherwise with the subcommand's exit code.
    """
    # With the defaults, importing and compiling trigger hundreds of garbage collections, and interpreter exit more.
    gc.set_threshold(100_000, 100)
    atexit.register(gc.freeze)
    # On Windows, a redirected stdout defaults to a code page that cannot encode θ or ≥.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)

    exit_code = EXIT_INVALID_INPUT
    try:
        _reject_empty_arguments(sys.argv[1:])
        with handle_signals():
            sys.exit(app(standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        sys.exit(error.format_message())
    except click.Abort as error:  # Typer converts every EOFError to Abort, which would hide its traceback
        raise error.__cause__ or error from None
    except MemoryError:
        message = "out of memory: use fewer clients or taxis"
        exit_code = EXIT_RUN_FAILED
    except click.ClickException as error:
        message = error.format_message()
    except RunFailedError as error:
        message = str(error)
        exit_code = EXIT_RUN_FAILED
    except InputError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    print(f"qrl-fed: {message}", file=sys.stderr)
    sys.exit(exit_code)
