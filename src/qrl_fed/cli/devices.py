"""The `qrl-fed fleet`, `qrl-fed server` and `qrl-fed client` commands."""

import os
from pathlib import Path
from typing import Annotated

import typer

from qrl_fed.cli import options
from qrl_fed.cli.signals import print_resume_hint_on_signal
from qrl_fed.common.errors import InputError

fleet_app = typer.Typer(
    help="Create and manage the directories and keys of a server and its devices.", no_args_is_help=True
)

FleetArgument = Annotated[
    Path, typer.Argument(metavar="DIR", help="The fleet's directory, or the server's directory within it.")
]
DevicesOption = Annotated[int, typer.Option("--devices", metavar="N", help="Number of devices.")]

# `server` declares its own --clients, with another default. The other three apply only to a simulation.
_SERVER_FLAGS = set(options.TRAINING_FLAGS) - {"clients", "hostile", "engine", "workers"}


@fleet_app.command("init")
def handle_fleet_init(
    fleet_directory: Annotated[Path, typer.Argument(metavar="DIR", help="The output directory.")],
    host: Annotated[str, typer.Option(metavar="NAME", help="The host name or IP address that devices connect to.")],
    device_count: DevicesOption,
    port: Annotated[int, typer.Option(metavar="N", help="The server's only public port.")] = 9092,
) -> None:
    """Create DIR/server, and DIR/device-1 and so on to copy to the devices."""
    from qrl_fed.runtime.devices.fleet import init_fleet

    for directory in init_fleet(fleet_directory, host, port, device_count):
        typer.echo(directory)


@fleet_app.command("add")
def handle_fleet_add(fleet_directory: FleetArgument, device_count: DevicesOption = 1) -> None:
    """Create directories for more devices. A running server accepts them immediately."""
    from qrl_fed.runtime.devices.fleet import add_devices

    for directory in add_devices(fleet_directory, device_count):
        typer.echo(directory)


@fleet_app.command("revoke")
def handle_fleet_revoke(
    fleet_directory: FleetArgument,
    device_name: Annotated[str, typer.Argument(metavar="DEVICE", help="The device's name, such as device-2.")],
) -> None:
    """Revoke a device's key permanently. A running server disconnects the device immediately."""
    from qrl_fed.runtime.devices.fleet import revoke_device

    revoke_device(fleet_directory, device_name)
    typer.echo(f"{device_name} revoked")


@fleet_app.command("list")
def handle_fleet_list(fleet_directory: FleetArgument) -> None:
    """List the registered and the revoked devices."""
    from qrl_fed.runtime.devices.fleet import list_devices

    typer.echo("\n".join(f"{name} {status}" for name, status in list_devices(fleet_directory).items()))


@options.add_flags(*_SERVER_FLAGS)
def handle_server(
    server_directory: Annotated[
        Path, typer.Argument(metavar="SERVER_DIR", help="The server's directory, from `qrl-fed fleet init`.")
    ],
    scenario: options.ScenarioArgument = None,
    client_count: Annotated[
        str | None, typer.Option("--clients", metavar="N", help="Number of devices to wait for.  [default: all]")
    ] = None,
    head: options.HeadOption = False,
    secure: options.SecureOption = False,
    show_trajectories: options.ShowTrajectoriesOption = False,
    assignments: options.SetOption = None,
    output_directory: options.OutOption = None,
    resume: options.ResumeOption = False,
    overwrite: options.OverwriteOption = False,
    **flags: str | None,
) -> None:
    """Train with real devices. --data is the server's own logs, for fitting the centres and for evaluation."""
    _reject_windows()
    from qrl_fed.common.records import RoundRecord
    from qrl_fed.config import merge_scenario
    from qrl_fed.report.console import format_round, print_result
    from qrl_fed.report.html import write_report
    from qrl_fed.runtime.devices.fleet import open_server
    from qrl_fed.runtime.devices.network import format_participation
    from qrl_fed.runtime.devices.server import configure_server, run_server
    from qrl_fed.storage.run_directory import open_run

    server = open_server(server_directory)
    output_directory = options.resolve_output_directory(output_directory, resume)
    declared_flags = {"clients": client_count, "head": head, "secure": secure, "show_trajectories": show_trajectories}
    overrides = merge_scenario(scenario, options.collect_settings({**flags, **declared_flags}, assignments))

    def log_round(record: RoundRecord) -> None:
        _log(f"round {record['round']}/{config.rounds}  {format_round(record, config)}{format_participation(record)}")

    with (
        print_resume_hint_on_signal(output_directory),
        open_run(output_directory, resume=resume, overwrite=overwrite) as run_directory,
    ):
        config = configure_server(server, run_directory, overrides)
        run_output = run_server(server, config, run_directory, _log, log_round)
        write_report(output_directory)
    print_result(run_output.result, output_directory)


def handle_client(
    device_directory: Annotated[
        Path, typer.Argument(metavar="DEVICE_DIR", help="This device's directory, from `qrl-fed fleet init`.")
    ],
    logs_path: Annotated[
        Path | None, typer.Option("--data", metavar="PATH", help="This device's GPS logs, which never leave it.")
    ] = None,
    env_id: Annotated[
        str | None, typer.Option("--env", metavar="ID", help="This device's Gymnasium environment, instead of --data.")
    ] = None,
    share_centres: Annotated[
        bool,
        typer.Option("--share-centres", help="Help to refit the centres, in secure sums of five or more devices."),
    ] = False,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="A setting for reading the logs, such as timezone; or client_envs, noise, shots or mitigation.",
        ),
    ] = None,
) -> None:
    """Train on this device's logs or environment at each request from its server, until stopped."""
    _reject_windows()
    from qrl_fed.config import build_backend_overrides
    from qrl_fed.runtime.devices.client import open_device_data, run_client
    from qrl_fed.runtime.devices.fleet import open_device

    if (logs_path is None) == (env_id is None):
        raise InputError("a client takes either --data, its GPS logs, or --env, its Gymnasium environment")
    if share_centres and env_id:
        raise InputError("--share-centres needs --data: a Gymnasium environment has no centres")
    try:
        device = open_device(device_directory)
        settings = options.collect_settings({"env": env_id}, assignments)
        if logs_path:
            settings["data"] = logs_path
        backend_overrides = build_backend_overrides(settings)
        client_data = open_device_data(settings, _log)
        compute_sums = client_data.compute_sums if share_centres else None
        run_client(device, client_data.open_task, _log, compute_sums, backend_overrides)
    except KeyboardInterrupt:
        _log("stopped")


def _reject_windows() -> None:
    if os.name == "nt":
        raise InputError("a server or a device protects its key with Unix file permissions: run it on Linux, or in WSL")


def _log(message: str) -> None:
    typer.echo(message, err=True)
