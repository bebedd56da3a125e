"""The arguments and options that several commands share. A flag sets the setting of the same name."""

import inspect
from collections.abc import Callable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

# Each table maps a setting's name to its flag's metavar and help text.
# Flag values remain strings, so that `Config` validates flags, scenario files and Python keywords alike.
TRAINING_FLAGS = {
    "clients": ("N", "Number of clients.  [default: 10]"),
    "version": ("A|B|C|D", "The preset circuit, with its features and actions.  [default: A]"),
    "layers": ("N", "Number of circuit layers."),
    "circuit": ("FILE", "A custom circuit: an OpenQASM 3 file, or the directory of a run that used it."),
    "model": ("NAME", "A classical control: linear, mlp4, mlp64, mlp32x32 (each also with -adam) or dina."),
    "data": ("PATH", "GPS logs: a file, a directory or an archive.  [default: a synthetic fleet]"),
    "taxis": ("N", "Number of taxis to use from the data."),
    "env": ("ID", "A Gymnasium environment, such as CartPole-v1, instead of GPS logs."),
    "rounds": ("N", "Number of rounds.  [default: 20]"),
    "seed": ("N", "Random seed for the initial parameters, exploration and shots.  [default: 0]"),
    "objective": ("tracking|routes|paper", "The cost function of a segmentation.  [default: tracking]"),
    "fit_centres": ("server|fleet", "`fleet` refits the centres from the clients' secure sums.  [default: server]"),
    "shots": ("N", "Shots for each circuit execution in training; 0 is exact.  [default: 512]"),
    "backend": ("fast|aer", "The compiled simulator, or Qiskit Aer.  [default: fast]"),
    "noise": ("NAME", "Noise model: eagle, heron, or a fake back end such as fake_torino."),
    "per_round": ("N", "Number of clients to sample for each round."),
    "aggregator": ("NAME", "mean (the default), median, trimmed, fedadam, fedyogi, krum, multikrum or bulyan."),
    "hostile": ("FRACTION", "Fraction of clients that are Byzantine and send false updates."),
    "engine": ("local|ray", "Where simulated clients run.  [default: local]"),
    "workers": ("N", "Number of threads or Ray actors.  [default: one per core]"),
}
READING_FLAGS = {
    "taxis": TRAINING_FLAGS["taxis"],
    "skip_taxis": ("N", "Number of taxis to skip first, to select a disjoint set."),
    "id_column": ("NAME", "The taxi id column, by name or by number from 1."),
    "time_column": ("NAME", "The timestamp column."),
    "lat_column": ("NAME", "The latitude column."),
    "lon_column": ("NAME", "The longitude column."),
    "trip_column": ("NAME", "The trip id column, or `none` to read continuous logs."),
    "valid_column": ("NAME", "The column that is false in invalid rows, or `none` to keep flagged rows."),
    "date_format": ("FORMAT", "The timestamp format, such as '%d/%m/%Y %H:%M'; `excel` for serial dates; or `fit`."),
    "coordinate_unit": ("UNIT", "The unit of positions: degrees, ddmm, semicircles, e5, e6 or e7."),
    "source_timezone": ("ZONE", "Time zone of the times that have no offset, such as UTC.  [default: they are local]"),
    "timezone": ("ZONE", "Time zone to convert absolute times to, such as Europe/Rome.  [default: from the positions]"),
    "max_gap_minutes": ("MINUTES", "A longer gap ends a trajectory.  [default: 60, or the policy's]"),
    "max_speed_kmh": ("SPEED", "A point that needs more speed is dropped.  [default: 200, or the policy's]"),
}

LogsArgument = Annotated[Path, typer.Argument(metavar="PATH", help="GPS logs: a file, a directory or an archive.")]
ScenarioArgument = Annotated[Path | None, typer.Argument(help="A TOML file of settings; flags override it.")]
HeadOption = Annotated[bool, typer.Option("--head", help="Also train the readout's weights and biases.")]
SecureOption = Annotated[
    bool, typer.Option("--secure", help="Use secure aggregation: the server sees only the sum of the clients' replies.")
]
ShowTrajectoriesOption = Annotated[
    bool,
    typer.Option("--show-trajectories", help="Show individual trajectories of real logs, not only aggregates."),
]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any setting; see `qrl-fed settings`.")
]
OutOption = Annotated[
    Path | None, typer.Option("--out", metavar="DIR", help="The output directory.  [default: runs/<time>]")
]
ResumeOption = Annotated[bool, typer.Option("--resume", help="Resume the interrupted run in --out.")]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace the run in --out.")]

CommandHandler = Callable[..., None]


def add_flags(*names: str) -> Callable[[CommandHandler], CommandHandler]:
    """Make a decorator that declares shared flags for a command.

    Args:
        names: Keys of `TRAINING_FLAGS` or `READING_FLAGS`. `--help` lists the flags in the order of those tables.

    Returns:
        A decorator for a function whose last parameter is `**flags`. It replaces that parameter in the signature that
        Typer reads, so `flags` receives a string or None for each name.
    """

    def extend_signature(handler: CommandHandler) -> CommandHandler:
        declared = list(inspect.signature(handler).parameters.values())[:-1]
        required = [parameter for parameter in declared if parameter.default is inspect.Parameter.empty]
        optional = declared[len(required) :]
        flags = [
            _make_flag_parameter(name, metavar, help_text)
            for name, (metavar, help_text) in (TRAINING_FLAGS | READING_FLAGS).items()
            if name in names
        ]
        vars(handler)["__signature__"] = inspect.Signature([*required, *flags, *optional])
        return handler

    return extend_signature


def _make_flag_parameter(name: str, metavar: str, help_text: str) -> inspect.Parameter:
    annotation = Annotated[str | None, typer.Option(metavar=metavar, help=help_text)]
    return inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=annotation)


def collect_settings(flags: Mapping[str, object], assignments: list[str] | None = None) -> dict[str, Any]:
    """Merge the settings on the command line.

    Args:
        flags: Flag values by setting name. None and False mean that the flag is absent.
        assignments: The KEY=VALUE strings of `--set`. A flag overrides an assignment to the same key.

    Returns:
        The user's settings, which `Config` has not yet validated.

    Raises:
        InputError: If an assignment is malformed.
    """
    from qrl_fed.config import mark_user_settings, parse_assignments

    flag_settings = {key: value for key, value in flags.items() if value is not None and value is not False}
    return mark_user_settings(parse_assignments(assignments or []) | flag_settings)


def resolve_output_directory(output_directory: Path | None, resume: bool = False) -> Path:
    """Return the value of `--out`, or by default a path under runs/ that is named after the time in milliseconds."""
    if output_directory:
        return output_directory
    if resume:
        raise typer.BadParameter("it needs --out, the directory of the run to resume", param_hint="--resume")
    timestamp = f"{datetime.now():%Y%m%d-%H%M%S-%f}"[:-3]
    return Path("runs", timestamp)
