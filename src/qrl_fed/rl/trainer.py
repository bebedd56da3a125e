"""One round of local training with any learner: from parameters and a client's state to new ones."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from qrl_fed.common.errors import InputError
from qrl_fed.common.rng import make_rng
from qrl_fed.common.serialisation import pack_value
from qrl_fed.config.groups import LearnerSettings
from qrl_fed.config.registries import LEARNERS
from qrl_fed.qmodel.model import Model
from qrl_fed.rl.learner import BaseLearner, EnvironmentFactory, TrainingJob, TrainResult
from qrl_fed.rl.rollout import check_parameters
from qrl_fed.rl.state import State

PRETRAINING_ROUNDS = 10
PRETRAINING_EPISODES = 16  # in each round of pretraining


def get_learner(settings: LearnerSettings) -> BaseLearner:
    """Return the learner that `settings` names. Raise InputError if it is not registered."""
    LEARNERS.check_name(settings.learner)
    return LEARNERS[settings.learner]


def train_round(
    model: Model,
    settings: LearnerSettings,
    make_environment: EnvironmentFactory,
    parameters: np.ndarray,
    state: State | None,
    *,
    server_round: int,
    episode_count: int,
    rng: np.random.Generator,
    pretrained_critic: bytes = b"",
    context: Sequence[float] = (),
    reward_scale: float = 1.0,
    seed: int | None = None,
) -> TrainResult:
    """Train `parameters` for `episode_count` episodes on one client.

    Args:
        model: The federated model.
        settings: The run's settings.
        make_environment: The factory of the client's environment.
        parameters: The global parameters, of shape (parameter_count,). Not modified.
        state: The state that the client's previous round returned, or None in its first. Not modified.
        server_round: The round, counted from 1.
        episode_count: The number of episodes to run.
        rng: The client's generator for this round.
        pretrained_critic: The result of `pretrain_critic`. Used only if `state` is None.
        context: The learner's part of the request's context.
        reward_scale: The factor by which the environment multiplies its rewards.
        seed: Replaces `settings.seed` as `TrainingJob.seed`.

    Returns:
        The updated parameters, the new state and the training metrics.

    Raises:
        InputError: If an argument is invalid, or the environment takes more steps than it declared.
    """
    learner = get_learner(settings)
    _check_trainable(learner, model, settings)
    if len(context) != learner.context_length:
        raise InputError(f"the learner's context must have length {learner.context_length}, not {len(context)}")
    job = TrainingJob(
        model=model,
        settings=settings,
        make_environment=make_environment,
        parameters=check_parameters(model, parameters),
        state=state,
        server_round=server_round,
        episode_count=episode_count,
        rng=rng,
        pretrained_critic=pretrained_critic,
        context=list(context),
        reward_scale=reward_scale,
        seed=settings.seed if seed is None else seed,
    )
    return learner.train(job)


def split_context(settings: LearnerSettings, context: list[float]) -> tuple[list[float], list[float]]:
    """Split a request's context into the task's part and the learner's, which follows it."""
    task_length = max(len(context) - get_learner(settings).context_length, 0)
    return context[:task_length], context[task_length:]


def _check_trainable(learner: BaseLearner, model: Model, settings: LearnerSettings) -> None:
    """Check the mandatory constraints, since settings from a message or a checkpoint bypass `build_config`."""
    for constraint in chain(learner.iter_constraints(settings), LearnerSettings.iter_constraints(settings)):
        if constraint.always and not constraint.satisfied:
            assignments = ", ".join(f"{key} = {getattr(settings, key)!r}" for key in constraint.keys.split())
            raise InputError(f"{assignments} needs {constraint.requirement}")
    if not len(model.live_indices):
        raise InputError("the model has no parameter that can change an output")


def count_critic_parameters(settings: LearnerSettings, feature_count: int, action_count: int) -> int:
    """Return the size of the classical value network that each client trains beside the model, or 0 for none."""
    return get_learner(settings).count_critic_parameters(settings, feature_count, action_count)


def needs_pretraining(settings: LearnerSettings) -> bool:
    """Return whether the server must call `pretrain_critic` before the first round."""
    return get_learner(settings).needs_pretraining(settings)


def pretrain_critic(model: Model, settings: LearnerSettings, make_environment: EnvironmentFactory) -> bytes:
    """Train the learner on the server, and serialise the arrays that it exports for new clients to start from.

    The parameters that are trained along with them are discarded, so only the clients' data shapes the final policy.
    """
    rng = make_rng(settings.seed, "rehearsal")
    parameters = model.init_parameters(rng)
    settings = settings.model_copy(update={"rounds": PRETRAINING_ROUNDS})
    state: State | None = None
    for server_round in range(1, PRETRAINING_ROUNDS + 1):
        parameters, state, *_ = train_round(
            model,
            settings,
            make_environment,
            parameters,
            state,
            server_round=server_round,
            episode_count=PRETRAINING_EPISODES,
            rng=rng,
        )
    assert state
    return pack_value(get_learner(settings).export_pretrained_state(state, settings))
