"""Simulates a whole run: the server runs in this process, and the clients on its threads or on Ray."""

import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from functools import cache

import numpy as np

from qrl_fed.client.client_app import read_evaluation_count
from qrl_fed.client.store import ClientStateStore
from qrl_fed.common.errors import InputError
from qrl_fed.common.records import LoadSummary
from qrl_fed.common.validation import attribute_errors_to, check_array
from qrl_fed.common.workers import open_thread_pool
from qrl_fed.config import Config
from qrl_fed.config.registries import BACKENDS, TASKS
from qrl_fed.protocol.client_backends import build_client_model
from qrl_fed.protocol.task import DataFrameReference, Logger, SimulatedTask
from qrl_fed.qmodel.backends.job_log import JobLog
from qrl_fed.qmodel.model import Model, add_routing, build_model
from qrl_fed.qmodel.spec import ModelSpec
from qrl_fed.runtime.attacks import add_byzantine_clients
from qrl_fed.runtime.client_setup import list_client_models, load_client_backends
from qrl_fed.runtime.edge.availability import Availability
from qrl_fed.runtime.edge.clock import EdgeGrid, EdgeNetwork, check_hardware_names
from qrl_fed.runtime.edge.clock_settings import has_clock
from qrl_fed.runtime.edge.evaluation_cost import EvaluationCost, compute_evaluation_cost
from qrl_fed.runtime.engines import make_thread_engine, open_actor_engine
from qrl_fed.runtime.grid import Engine, LocalGrid, make_server_context
from qrl_fed.runtime.ray_engine import connect_cluster, require_ray
from qrl_fed.runtime.server_setup import (
    RoundCallback,
    RunOutput,
    build_server_context,
    finalise_run,
    ignore_event,
    log_custom_circuit,
)
from qrl_fed.runtime.workload import estimate_run_cost
from qrl_fed.server.flower_strategies import select_strategy_class
from qrl_fed.server.network import Network
from qrl_fed.server.privacy import require_accountant
from qrl_fed.server.server_app import make_server_app
from qrl_fed.storage.initial_policy import load_initial_model
from qrl_fed.storage.run_directory import RunDirectory

NOT_RESUMABLE_MESSAGE = (
    "cannot be resumed: a checkpoint holds the state of a named aggregator, but not of a Strategy object"
)


def build_checked_model(
    config: Config,
    run_directory: RunDirectory | None = None,
    simulated: bool = True,
    stored_spec: ModelSpec | None = None,
) -> Model:
    """Build the run's model, and make the checks that `build_config` cannot, before any data is read.

    Args:
        config: The run's settings.
        run_directory: The run's directory, if it has one. A resumed run uses the model spec that is stored there.
        simulated: False if the clients are other machines.
        stored_spec: As in `run_simulation`.

    Returns:
        The model, before any feature scales are fitted to data.

    Raises:
        InputError: If a setting names something unknown, needs a missing extra, or does not suit this kind of run.
    """
    if config.strategy and run_directory and run_directory.is_resumed:
        raise InputError(f"the run in {run_directory.path} {NOT_RESUMABLE_MESSAGE}")
    select_strategy_class(config)  # raises for an unknown aggregator
    if config.strategy and run_directory:
        warnings.warn(f"if it is stopped, this run {NOT_RESUMABLE_MESSAGE}", stacklevel=4)
    check_hardware_names(config)
    if not simulated and (config.score_clients or config.personalise_episodes):
        key = "score_clients" if config.score_clients else "personalise_episodes"
        raise InputError(
            f"{key} is for a simulation, since the server cannot know a real device's data, environment or noise: "
            "to fine-tune on a device, run `qrl-fed simulate --set init_from=RUN` there"
        )
    if simulated and config.buffer and not (config.devices or config.links):
        raise InputError(f"buffer = {config.buffer} needs devices or links: without them all replies arrive together")
    if config.engine == "ray":
        require_ray()
    if config.privacy_epsilon:
        require_accountant()
    model = _build_initial_model(config, run_directory, stored_spec)
    if config.noise or BACKENDS[str(config.backend)].is_external:
        # Fail early if the noisy circuit is too large to trace, or a resumed run's estimator was not passed again.
        model.make_runner(1, config.eval_shots, choosing=True)
    for backend in load_client_backends(config, model, run_directory):
        if backend.settings.noise:
            build_client_model(model.spec, backend).make_runner(1, backend.settings.eval_shots, choosing=True)
    return model


def _build_initial_model(config: Config, run_directory: RunDirectory | None, stored_spec: ModelSpec | None) -> Model:
    """Build the model from the checkpoint or `stored_spec`, or else from `init_from`, or else from the settings."""
    spec = run_directory.spec if run_directory else stored_spec
    parameters = None
    if spec and run_directory and config.init_from:
        parameters = np.array(run_directory.initial_parameters or [], np.float32)
    elif config.init_from:
        spec, parameters = load_initial_model(config)
    model = build_model(add_routing(spec or TASKS[config.task].build_spec(config), config.noise), config)
    if parameters is not None:
        with attribute_errors_to("the checkpoint"):
            model.stored_parameters = check_array(
                "initial_parameters", parameters, np.floating, (model.parameter_count,)
            )
    return model


def run_simulation(
    config: Config,
    run_directory: RunDirectory | None = None,
    on_round: RoundCallback = ignore_event,
    prepared_data: object = None,
    log: Logger = ignore_event,
    on_load_summary: Callable[[LoadSummary], None] = ignore_event,
    dataframe: DataFrameReference | None = None,
    stored_spec: ModelSpec | None = None,
) -> RunOutput:
    """Run the ServerApp and the simulated clients' ClientApp on the task `config.task`.

    Args:
        config: The run's settings.
        run_directory: Where checkpoints and results are written, or None to write nothing.
        on_round: Called with each round's record.
        prepared_data: The result of the task's `load_data`, if the caller has already loaded it. It is not modified.
        log: Receives the names in a custom circuit, and the cost estimate for an external back end.
        on_load_summary: Receives the load summary, if the task read a user's data.
        dataframe: The caller's data, instead of the file that `config.data` names.
        stored_spec: For a run with no directory, the model to train instead of the one that `config` builds.

    Returns:
        The result and the final policy.

    Raises:
        InputError: If the settings, the data or the checkpoint are invalid.
        RunFailedError: If the server rejects every reply in several consecutive rounds.
    """
    backend = BACKENDS[str(config.backend)]
    job_log = JobLog(config.max_jobs, run_directory.job_log_path if run_directory else None)
    config = backend.attach_job_log(config, job_log)
    if run_directory and run_directory.is_resumed:
        job_log.restore_state()
    model = build_checked_model(config, run_directory, stored_spec=stored_spec)
    log_custom_circuit(model, log)
    task = TASKS[config.task]
    start_time = time.perf_counter()
    client_state_path = run_directory.get_client_state_path() if run_directory else None
    with ExitStack() as stack:
        ray = stack.enter_context(connect_cluster(config)) if config.engine == "ray" else None
        # Entered before the thread pool, so that the stores are closed after the threads that use them have ended.
        store_stack = stack.enter_context(ExitStack())
        map_function = stack.enter_context(open_thread_pool(config.thread_count)).map

        data = task.load_data(config, map_function, dataframe) if prepared_data is None else prepared_data
        simulated_task = task.open_simulation(config, model, data)
        if simulated_task.load_summary:
            on_load_summary(simulated_task.load_summary)
        _log_cost_estimate(config, simulated_task, log)
        server_task = simulated_task.task
        client_data = simulated_task.client_data

        @cache
        def get_store() -> ClientStateStore:
            """Open the clients' store on first use, because its directory does not exist until round 0 is saved."""
            store = store_stack.enter_context(closing(ClientStateStore(client_state_path, is_simulation=True)))
            store.begin_run(server_context.checkpoint.run, server_context.setup)
            return store

        # The secure sums of a refit precede the run's setup, and leave no state that a checkpoint needs.
        refit_store = store_stack.enter_context(closing(ClientStateStore()))
        refit_engine = make_thread_engine(
            client_data.open_task, lambda: refit_store, map_function, None, client_data.compute_sums
        )
        grid = _make_grid(config, simulated_task, refit_engine, get_store, run_directory)
        server_context = build_server_context(
            config, server_task, grid.network, run_directory, on_round, start_time, grid
        )

        if backend.enforces_max_jobs and run_directory and not run_directory.is_resumed:
            server_context.save(server_context.checkpoint)  # so that a run that stops within round 0 can be resumed

        if ray is None:
            engine = make_thread_engine(
                client_data.open_task, get_store, map_function, server_task.model, learner=config.learner
            )
        else:
            engine = stack.enter_context(open_actor_engine(ray, config, client_data.open_task, get_store))
        if config.hostile:
            engine = add_byzantine_clients(
                engine, config, server_task.model.codec, server_context.make_reply_codec, simulated_task.client_count
            )
        grid.engine = engine

        server_app = make_server_app(lambda *_: nullcontext(server_context))
        server_app(grid, make_server_context())
        return finalise_run(config, server_context, run_directory)


def _log_cost_estimate(config: Config, simulated_task: SimulatedTask, log: Logger) -> None:
    if not BACKENDS[str(config.backend)].is_external:
        return
    if estimate := estimate_run_cost(config, simulated_task.task, simulated_task.client_count):
        log(estimate)


def _make_grid(
    config: Config,
    simulated_task: SimulatedTask,
    engine: Engine,
    get_store: Callable[[], ClientStateStore],
    run_directory: RunDirectory | None,
) -> LocalGrid:
    """Make a grid with a simulated clock if any edge setting is used, and otherwise one that replies immediately."""
    if not has_clock(config):
        return LocalGrid(Network(simulated_task.client_count), engine)
    online_intervals = simulated_task.online_intervals
    model = simulated_task.task.model
    if config.charge_shots_and_noise:
        client_models = list_client_models(model, load_client_backends(config, model, run_directory))
        evaluation_costs = [compute_evaluation_cost(client_model) for client_model in client_models]
    else:
        evaluation_costs = [EvaluationCost(model.flops)]
    network = EdgeNetwork(
        config,
        simulated_task.client_count,
        evaluation_costs=evaluation_costs,
        count_evaluations=lambda request: read_evaluation_count(get_store(), request),
        max_request_age_seconds=config.deadline if config.buffer else 0,
        availability=Availability(online_intervals) if online_intervals else None,
    )
    return EdgeGrid(network, engine)
