"""The ServerApp and ClientApp for `flwr run`, on real SuperNodes or in Flower's simulation.

In Flower's simulation, the clients have the same data as in `qrl-fed simulate`.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from qrl_fed.client.client_app import ClientContext, make_client_app
from qrl_fed.common.errors import InputError
from qrl_fed.common.records import RoundRecord
from qrl_fed.config import Config, mark_user_settings, merge_scenario
from qrl_fed.config.groups import MIN_SECAGG_CLIENTS
from qrl_fed.config.registries import TASKS
from qrl_fed.data.load_summary import describe_participation
from qrl_fed.protocol.messages import SECAGG_ACTION, SECURE_ACTION, SUMS_ACTION
from qrl_fed.protocol.task import ClientData, ServerTask
from qrl_fed.runtime.edge.clock_settings import reject_simulation_settings
from qrl_fed.runtime.engines import MappingStore
from qrl_fed.runtime.flower_network import FlowerNetwork, SuperNodeNetwork
from qrl_fed.runtime.server_setup import build_server_context, finalise_run
from qrl_fed.runtime.simulation import build_checked_model
from qrl_fed.runtime.supernode import get_node_state, handle_supernode_message, parse_settings
from qrl_fed.server.network import Network
from qrl_fed.server.rounds import ServerContext
from qrl_fed.server.server_app import make_server_app
from qrl_fed.storage.initial_policy import build_run_config
from qrl_fed.storage.run_directory import open_run

REGISTRATION_TIMEOUT_SECONDS = 20  # Flower's simulation registers its nodes after it starts the ServerApp
SIMULATION_TASK_TYPE = "flwr-simulation"  # `Grid.run.primary_task_type`; any other value means a deployment
SIMULATION_RECORD_KEY = "qrl-simulation"  # is in a node's state once the server has announced a simulation


def _get_scenario_and_settings(context: Context) -> tuple[str, str]:
    """Return the scenario file's path and the KEY=VALUE settings from `--run-config`. Either may be empty."""
    return str(context.run_config["scenario"]), str(context.run_config["settings"])


def _build_run_config(scenario: str, settings: str, **defaults: Any) -> Config:
    """Build the run's Config. `settings` override the scenario file, which overrides `defaults`."""
    scenario_path = _parse_absolute_path("scenario", scenario)
    overrides = merge_scenario(scenario_path, mark_user_settings(parse_settings(settings)))
    config = build_run_config(defaults | overrides)
    _parse_absolute_path("data", config.data)
    reject_simulation_settings(config, "`flwr run`")
    return config


def _parse_absolute_path(key: str, value: Any) -> Path | None:
    """Convert `value` to a Path, or to None if it is empty. Raise InputError if it is relative."""
    if not value:
        return None
    path = Path(value)
    if not path.is_absolute():
        raise InputError(
            f"{key} must be an absolute path, not {str(value)!r}: Flower runs the app in another working directory"
        )
    return path


@contextmanager
def _open_server_context(grid: Grid, context: Context) -> Iterator[ServerContext]:
    """Yield the context for the round loop, and write the run's files after the last round."""
    start_time = time.perf_counter()
    output_directory = _parse_absolute_path("out", context.run_config["out"])
    with open_run(output_directory) if output_directory else nullcontext() as run_directory:
        if grid.run.primary_task_type == SIMULATION_TASK_TYPE:
            config, task, network = _prepare_simulation(grid, context)
        else:
            config, task, network = _prepare_deployment(grid, context)
        server_context = build_server_context(config, task, network, run_directory, _print_round, start_time, grid)
        if server_context.checkpoint.refit:
            _, participation = server_context.checkpoint.refit
            _print_line(describe_participation(participation))
        yield server_context
        finalise_run(config, server_context, run_directory)


def _prepare_deployment(grid: Grid, context: Context) -> tuple[Config, ServerTask, Network]:
    """Open the server's task, and wait for `clients` SuperNodes. The default is the number already connected."""
    connected_count = len(list(grid.get_node_ids()))
    config = _build_run_config(*_get_scenario_and_settings(context), clients=max(connected_count, 1))
    reject_simulation_settings(config, "SuperNodes", "mode", "random_search", "reference_district")
    model = build_checked_model(config, simulated=False)
    task = TASKS[config.task].open_server(config, model, _print_line)
    min_online_count = MIN_SECAGG_CLIENTS if config.secure else 1
    _print_line(f"waiting up to {config.deadline:g} s for {config.clients} SuperNodes")
    return config, task, SuperNodeNetwork(grid, config.clients, config.deadline, min_online_count, _print_line)


def _prepare_simulation(grid: Grid, context: Context) -> tuple[Config, ServerTask, Network]:
    """Load the task's data, wait for Flower's simulated nodes, and announce the simulation to them."""
    config = _build_run_config(*_get_scenario_and_settings(context))
    model = build_checked_model(config)
    task = TASKS[config.task]
    simulated_task = task.open_simulation(config, model, task.load_data(config, map, None))
    network = FlowerNetwork(grid, simulated_task.client_count, REGISTRATION_TIMEOUT_SECONDS)
    # A node cannot detect a simulation itself: a real SuperNode may have a partition-id in its config too.
    node_ids = map(network.get_node_id, range(simulated_task.client_count))
    announcements = [Message(RecordDict(), node_id, MessageType.QUERY) for node_id in node_ids]
    grid.send_and_receive(announcements, timeout=config.deadline)
    return config, simulated_task.task, network


def _print_round(record: RoundRecord) -> None:
    line = f"round {record['round']}  cost {record['cost']:.3f}"
    if "clients" in record:
        line += f"  replies {len(record['clients'])}"
    _print_line(line)


def _print_line(text: str) -> None:
    print(text, flush=True)


@cache
def _open_simulated_clients(scenario: str, settings: str) -> ClientData:
    config = _build_run_config(scenario, settings)
    return TASKS[config.task].open_simulated_clients(config)


def _build_simulated_client_context(context: Context) -> ClientContext:
    """Keep the node's state in Flower's Context, because any of Flower's workers may handle its next message."""
    client_data = _open_simulated_clients(*_get_scenario_and_settings(context))
    return ClientContext(
        client_data.open_task,
        MappingStore(get_node_state(context)),
        allow_missing_state=False,
        compute_sums=client_data.compute_sums,
        is_simulated=True,
    )


server = make_server_app(_open_server_context)
client = ClientApp()


@client.query()
def _accept_simulation(message: Message, context: Context) -> Message:
    """Mark the node as simulated, if its config has exactly the two keys that Flower's simulation sets.

    A node that is configured with local data has further keys, so it ignores the announcement.
    """
    if context.node_config.keys() == {"partition-id", "num-partitions"}:
        context.state[SIMULATION_RECORD_KEY] = ConfigRecord()
    return Message(RecordDict(), reply_to=message)


@client.train()
@client.train(SECURE_ACTION)
@client.query(SUMS_ACTION)
@client.query(SECAGG_ACTION)
def _dispatch_message(message: Message, context: Context) -> Message:
    if SIMULATION_RECORD_KEY in context.state:
        return make_client_app(_build_simulated_client_context)(message, context)
    return handle_supernode_message(message, context)
