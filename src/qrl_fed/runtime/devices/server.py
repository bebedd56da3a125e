"""`qrl-fed server`: runs the round loop of `simulate`, with real devices as its clients."""

import time
from contextlib import nullcontext
from typing import Any

from qrl_fed.common.errors import InputError
from qrl_fed.config import Config
from qrl_fed.config.groups import MIN_SECAGG_CLIENTS
from qrl_fed.config.registries import TASKS
from qrl_fed.data.load_summary import describe_participation
from qrl_fed.jit import notify_on_compile
from qrl_fed.protocol.task import Logger
from qrl_fed.runtime.devices.fleet import FleetDirectory, list_registered_keys
from qrl_fed.runtime.devices.gateway import open_gateway, open_listener
from qrl_fed.runtime.devices.network import DeviceNetwork
from qrl_fed.runtime.edge.clock_settings import reject_simulation_settings
from qrl_fed.runtime.server_setup import (
    RoundCallback,
    RunOutput,
    build_server_context,
    finalise_run,
    log_custom_circuit,
)
from qrl_fed.runtime.simulation import build_checked_model
from qrl_fed.server.server_app import make_server_app
from qrl_fed.storage.initial_policy import build_run_config
from qrl_fed.storage.run_directory import RunDirectory


def configure_server(
    server_directory: FleetDirectory, run_directory: RunDirectory, overrides: dict[str, Any]
) -> Config:
    """Build and validate the settings of a run on real devices.

    Args:
        server_directory: The server's directory, with the devices' public keys.
        run_directory: The run's output directory. A resumed run takes its settings from there.
        overrides: The user's settings. `clients` is the number of devices to wait for, and defaults to the number
            that were registered when the run began.

    Returns:
        The run's settings.

    Raises:
        InputError: If no device is registered, `clients` does not suit the fleet, or a setting needs a simulation.
    """
    device_count = len(list_registered_keys(server_directory))
    if device_count == 0:
        raise InputError(f"every device of {server_directory.path} is revoked: add one with `qrl-fed fleet add`")
    if run_directory.is_resumed:
        return run_directory.restore_config(overrides)
    config = build_run_config({"clients": device_count} | overrides)
    if config.clients > device_count:
        raise InputError(f"clients = {config.clients} is more than the {device_count} registered devices")
    if config.privacy_epsilon and config.clients < device_count:
        # The noisy sum is divided by the expected number of clients, so extra devices would enlarge every update.
        raise InputError(
            f"privacy_epsilon samples from all {device_count} registered devices, "
            f"but clients = {config.clients}: leave clients unset"
        )
    reject_simulation_settings(config, "real devices", "mode", "random_search", "reference_district")
    return config


def run_server(
    server_directory: FleetDirectory, config: Config, run_directory: RunDirectory, log: Logger, on_round: RoundCallback
) -> RunOutput:
    """Accept the devices' connections, run all rounds, and write the results.

    Args:
        server_directory: The server's directory, with its address, certificate and the devices' public keys.
        config: The result of `configure_server`.
        run_directory: Receives the checkpoints and the results.
        log: Receives progress messages.
        on_round: Called with each round's record.

    Returns:
        The run's result and policy.

    Raises:
        InputError: If the port cannot be bound, or the settings or the server's data are invalid.
    """
    start_time = time.perf_counter()
    model = build_checked_model(config, run_directory, simulated=False)
    log_custom_circuit(model, log)
    with open_listener(server_directory) as listener, notify_on_compile(log):
        task = TASKS[config.task].open_server(config, model, log)
        with open_gateway(server_directory, listener, log) as gateway:
            log(f"listening at {server_directory.address}")
            min_clients = MIN_SECAGG_CLIENTS if config.secure else 1
            network = DeviceNetwork(
                gateway, config.clients, config.deadline, log, min_clients, is_private=bool(config.privacy_epsilon)
            )
            if config.fit_centres == "fleet" and not run_directory.is_resumed:
                log("the devices that were started with --share-centres will first refit the centres")
            server_context = build_server_context(
                config, task, network, run_directory, on_round, start_time, gateway.grid
            )
            if server_context.checkpoint.refit:
                _, participation = server_context.checkpoint.refit
                log(describe_participation(participation))
            server_app = make_server_app(lambda *_: nullcontext(server_context))
            server_app(gateway.grid, gateway.context)
        return finalise_run(config, server_context, run_directory, server_directory.path)
