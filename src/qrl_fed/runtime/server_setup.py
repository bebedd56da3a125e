"""The steps before and after the round loop that all runtimes share: building its context, and writing the result."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from flwr.serverapp import Grid

from qrl_fed.circuits.custom import describe_custom_circuit
from qrl_fed.common.records import Result, RoundRecord, find_best_round
from qrl_fed.common.serialisation import FORMAT, make_paths_absolute
from qrl_fed.config import Config
from qrl_fed.config.groups import BackendSettings, LearnerSettings
from qrl_fed.config.registries import TASKS
from qrl_fed.protocol.messages import RunSetup
from qrl_fed.protocol.task import RefittableTask, ServerTask
from qrl_fed.qmodel.model import Model, build_model, make_initial_parameters
from qrl_fed.rl.gradient_learner import GradientLearner
from qrl_fed.rl.learner import ReplyCodec
from qrl_fed.rl.trainer import count_critic_parameters, get_learner, needs_pretraining, pretrain_critic, split_context
from qrl_fed.runtime.client_setup import (
    build_client_evaluator,
    encode_client_setups,
    extend_setup,
    load_client_backends,
)
from qrl_fed.server.analytics import FederatedAnalytics
from qrl_fed.server.exchange import MessageExchange
from qrl_fed.server.flower_strategies import select_strategy_class
from qrl_fed.server.network import Network
from qrl_fed.server.optimiser_strategy import ServerOptimiserStrategy
from qrl_fed.server.personalisation import score_personalisation
from qrl_fed.server.personalisation_strategies import plan_personalisation
from qrl_fed.server.privacy import DPFedAvg
from qrl_fed.server.rounds import ServerContext
from qrl_fed.server.strategies import Strategy
from qrl_fed.storage.checkpoint import Checkpoint
from qrl_fed.storage.checkpoint_validation import validate_resumed_state
from qrl_fed.storage.result import describe_environment
from qrl_fed.storage.run_directory import POLICY_FILE, RESULT_FILE, RunDirectory
from qrl_fed.storage.stored_policy import StoredPolicy

RoundCallback = Callable[[RoundRecord], None]


class RunOutput(NamedTuple):
    """A finished run's result, as in result.json, and its final policy."""

    result: Result
    policy: StoredPolicy


def ignore_event(_: object) -> None:
    """Do nothing. This is the default for optional callbacks."""


def build_server_context(
    config: Config,
    task: ServerTask,
    network: Network,
    run_directory: RunDirectory | None,
    on_round: RoundCallback,
    start_time: float,
    grid: Grid | None = None,
) -> ServerContext:
    """Build everything that the round loop needs, for a new run or a resumed one.

    Args:
        config: The run's settings.
        task: The server's side of the task. It is refitted in place if `config.fit_centres` is "fleet".
        network: The clients' availability and the clock.
        run_directory: Where checkpoints are read and written, or None to store nothing.
        on_round: Called with each round's record.
        start_time: The value of `time.perf_counter()` when the run started.
        grid: Required only for the refit, which queries the clients before the first round.

    Returns:
        The argument for the ServerApp.

    Raises:
        InputError: If the checkpoint is damaged, or was made on other data.
    """
    checkpoint = run_directory.restore_checkpoint() if run_directory else Checkpoint()
    if task.model.stored_parameters is not None:
        checkpoint.initial_parameters = task.model.stored_parameters.tolist()
    if config.fit_centres == "fleet":
        _refit_task(config, cast(RefittableTask, task), network, cast(Grid, grid), checkpoint)
    if run_directory:
        run_directory.check_data(task.matches_digest)
    strategy = _build_strategy(config, task.model, network)
    if checkpoint.rounds:
        context_lengths = len(task.context), get_learner(config).context_length
        validate_resumed_state(checkpoint, strategy.get_state(), task.model.parameter_count, *context_lengths)
    setup = _build_run_setup(config, task, strategy, network.client_count)
    backends = load_client_backends(config, task.model, run_directory)
    checkpoint.client_routings = [backend.routed.model_dump() if backend.routed else None for backend in backends]
    setup = extend_setup(setup, config, backends, network.client_count)
    save_checkpoint: Callable[[Checkpoint], None] = ignore_event
    if run_directory:
        save_checkpoint = partial(run_directory.save_checkpoint, config, task.model.spec, task.digest)
    return ServerContext(
        settings=config,
        task=task,
        strategy=strategy,
        network=network,
        setup=setup.to_bytes(),
        checkpoint=checkpoint,
        save=save_checkpoint,
        on_round=on_round,
        start_time=start_time,
        make_reply_codec=partial(_make_reply_codec, setup, task.model),
        client_setups=encode_client_setups(setup),
        client_evaluator=build_client_evaluator(config, task, backends, network.client_count),
        personalisation=plan_personalisation(config, task.model, network, strategy),
    )


def log_custom_circuit(model: Model, log: Callable[[str], None]) -> None:
    """Log the names that a custom circuit takes as inputs, those that are trained, and its observables."""
    for label, text in describe_custom_circuit(model.spec.circuit, model.spec.features, model.spec.actions):
        log(f"{label}: {text}")


def _make_reply_codec(
    setup: RunSetup, model: Model, parameters: bytes, episode_count: int, context: list[float]
) -> ReplyCodec:
    if not setup.counts:  # under differential privacy, a client sends only an ordinary update
        return model.codec
    _, learner_context = split_context(setup.learner, context)
    return get_learner(setup.learner).make_reply_codec(model, setup.learner, parameters, episode_count, learner_context)


def _refit_task(config: Config, task: RefittableTask, network: Network, grid: Grid, checkpoint: Checkpoint) -> None:
    """Apply the checkpoint's refit to `task`. If there is none yet, first compute it from the clients' secure sums."""
    if not checkpoint.refit:
        analytics = FederatedAnalytics(MessageExchange(grid, network), config, checkpoint.run)
        refit_state, pass_count = task.refit(analytics.compute_secure_sum)
        checkpoint.refit = refit_state, analytics.summarise_participation(pass_count)
    task.apply_refit(*checkpoint.refit)


def _build_strategy(config: Config, model: Model, network: Network) -> Strategy:
    strategy_class = select_strategy_class(config)
    initial_parameters = make_initial_parameters(model, config.seed)
    base_strategy = strategy_class(config, network, initial_parameters, model.angle_count)
    strategy: Strategy = base_strategy
    if config.privacy_epsilon:
        strategy = DPFedAvg(base_strategy, config, model.live_indices)
    learner = get_learner(config)
    if isinstance(learner, GradientLearner):
        strategy = ServerOptimiserStrategy(strategy, learner, config, model, network.client_count)
    return strategy


def _build_run_setup(config: Config, task: ServerTask, strategy: Strategy, client_count: int) -> RunSetup:
    """Build the setup that clients receive, with a pretrained critic if the learner and the task provide for one."""
    learner_settings = config.extract_group(LearnerSettings)
    setup = RunSetup(
        task=config.task,
        spec=task.model.spec,
        backend=config.extract_group(BackendSettings),
        learner=get_learner(config).adapt_to_clients(learner_settings, config.count_episode_shares(client_count)),
        task_payload=task.task_payload,
        counts=strategy.allows_client_metrics,
    )
    if not needs_pretraining(learner_settings):
        return setup
    noiseless_model = build_model(task.model.spec, BackendSettings(shots=0))
    pretraining_task = task.make_pretraining_task(setup, noiseless_model)
    if pretraining_task is None:
        return setup
    make_environment = partial(pretraining_task.make_environment, context=task.context)
    critic = pretrain_critic(noiseless_model, learner_settings, make_environment)
    return setup.model_copy(update={"critic": critic})


def finalise_run(
    config: Config,
    server_context: ServerContext,
    run_directory: RunDirectory | None,
    server_directory: Path | None = None,
) -> RunOutput:
    """Build the result and the policy after the last round, and write the run's files.

    Args:
        config: The run's settings.
        server_context: The context with which the round loop ran.
        run_directory: Where the files are written, or None to write nothing.
        server_directory: The directory with the server's keys, in a run on real devices. The result records it.

    Returns:
        The result and the final policy.
    """
    task = server_context.task
    parameters = server_context.strategy.get_policy_parameters()[0]
    result = _build_result(config, server_context, parameters, server_directory)
    policy = StoredPolicy(config, task.model.spec, task.task_payload, parameters)
    if run_directory:
        result_json = json.dumps(result, indent=1, allow_nan=False)
        artifacts = task.build_artifacts(policy)
        run_directory.write_files(artifacts | {POLICY_FILE: policy.to_bytes(), RESULT_FILE: result_json.encode()})
    return RunOutput(result, policy)


def _build_result(
    config: Config, server_context: ServerContext, parameters: np.ndarray, server_directory: Path | None
) -> Result:
    model = server_context.task.model
    checkpoint = server_context.checkpoint
    strategy = server_context.strategy
    critic_parameter_count = count_critic_parameters(config, len(model.spec.features), len(model.spec.actions))
    result: Result = {
        "format": FORMAT,
        "config": make_paths_absolute(config.model_dump(mode="json")),
        "env": describe_environment(),
        "deployed": server_context.network.is_deployed,
        "parameters": parameters.tolist(),
        "model": {
            "parameters": model.parameter_count,
            "live_parameters": len(model.live_indices),
            "value_network_parameters": critic_parameter_count,
            "payload_bytes": model.codec.payload_bytes,
            "setup_bytes": max(map(len, server_context.client_setups or [server_context.setup])),
            "angles": model.angle_count,
            "live": model.live_indices.tolist(),
            "features": list(model.spec.features[model.spec.recurrent :]),
            "live_features": [model.spec.features[index] for index in model.live_features],
        },
        "rounds": checkpoint.rounds,
        "best_round": find_best_round(checkpoint.rounds, TASKS[config.task].has_validation_split),
        **server_context.task.build_results(parameters, config.rounds),
        "client_angles": strategy.get_client_angles(),
        "timing": {
            "updates": sum(
                record.get("updates", 0) for record in (*checkpoint.rounds, *checkpoint.personalisation_rounds)
            ),
            "train_seconds": checkpoint.train_seconds,
            "total_seconds": checkpoint.total_seconds,
        },
    }
    if config.personalise_episodes:
        result["personalisation"] = score_personalisation(server_context)
    if server_directory:
        result["server_folder"] = str(server_directory.absolute())
    reply_bits = get_learner(config).reply_bits_per_episode
    if reply_bits and strategy.allows_client_metrics and not config.secure:
        result["model"]["reply_bits_per_episode"] = reply_bits
    if model.spec.routed:
        result["model"]["routing"] = model.spec.routed.summarise_routing()
    result["data"]["clients"] = server_context.network.client_count
    if isinstance(strategy, ServerOptimiserStrategy):
        strategy = strategy.strategy
    if isinstance(strategy, DPFedAvg):
        result["privacy"] = strategy.mechanism._asdict()
    return result
