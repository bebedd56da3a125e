"""The base of compiled learners that update after each few steps, on batches from a replay buffer.

To add one:

1. Define a `struct` with a `policy` field, and register `select_action` and `train_step` for it. Numba compiles both.
2. Subclass `ReplayLearner`, and implement `build` and `count_evaluations`.
3. Add an instance of the subclass to `qrl_fed.config.registries.LEARNERS`.
"""

import math
from abc import abstractmethod
from typing import NamedTuple, Protocol

import numpy as np

from qrl_fed.common.errors import InputError
from qrl_fed.common.serialisation import unpack_value
from qrl_fed.common.validation import attribute_errors_to, check_choice, check_mapping
from qrl_fed.config.groups import LearnerSettings
from qrl_fed.jit import generic, struct
from qrl_fed.qmodel.model import Model
from qrl_fed.qmodel.spec import ModelSpec
from qrl_fed.rl.environment import get_mask_size
from qrl_fed.rl.learner import BaseLearner, TrainingJob, TrainMetrics, TrainResult
from qrl_fed.rl.losses import compute_huber_loss
from qrl_fed.rl.policy import TrainablePolicy, get_policy_state
from qrl_fed.rl.replay import STATE, Batch, ReplayBuffer, add_transition, allocate_batch, grow_buffer, sample_batch
from qrl_fed.rl.rollout import Rollout, act, record_transition, run_agent, store_recurrent_state
from qrl_fed.rl.state import State, check_array_like, check_mean_square, check_moments, check_replay_rows


class LearnerInstance(Protocol):
    """A `struct` that holds the arrays and constants of a learner on one client during one round."""

    @property
    def policy(self) -> TrainablePolicy:
        """The federated model, whose parameters the client returns to the server."""
        ...


@generic
def select_action(instance: LearnerInstance, obs: np.ndarray, epsilon: float, rng: np.random.Generator) -> int:
    """Select an action during training.

    For a recurrent model, it must evaluate `instance.policy.action_runner` on `obs`, even on an exploring step.

    Args:
        instance: The result of `ReplayLearner.build`.
        obs: The observation, in the first column of a float32 array of shape (feature_count + mask_size, lanes).
            The features are followed by the action mask, if the environment has one.
        epsilon: The exploration probability in this episode.
        rng: The client's generator.

    Returns:
        The index of the action.
    """
    raise NotImplementedError


@generic
def train_step(instance: LearnerInstance, batch: Batch, rng: np.random.Generator) -> None:
    """Update the learner on one batch, and write the TD errors, which give the reported loss, to `batch.errors`.

    Args:
        instance: The result of `ReplayLearner.build`.
        batch: Transitions from the replay buffer.
        rng: The client's generator.
    """
    raise NotImplementedError


@struct
class TrainingAgent(NamedTuple):
    """The agent that explores, fills the replay buffer and updates a learner. It runs one episode at a time."""

    learner: LearnerInstance
    replay: ReplayBuffer
    batch: Batch
    epsilons: np.ndarray  # float64 [episodes]
    pending_target_syncs: np.ndarray  # bool [episodes]: whether to copy the target parameters at the episode's start
    update_interval: int  # in steps
    totals: np.ndarray  # float64 [2]: the sum of the rewards, and the sum of the updates' losses


@act.register(TrainingAgent)
def _select_training_action(
    agent: TrainingAgent, rollout: Rollout, obs: np.ndarray, lane_count: int, rng: np.random.Generator
) -> None:
    policy = agent.learner.policy
    episode = rollout.episodes[0]
    if agent.pending_target_syncs[episode]:
        agent.pending_target_syncs[episode] = False
        for index in range(policy.parameters.shape[1]):
            policy.target_parameters[0, index] = policy.parameters[0, index]
    rollout.actions[0] = select_action(agent.learner, obs, agent.epsilons[episode], rng)
    store_recurrent_state(rollout, policy.action_runner.outputs, 0)


@record_transition.register(TrainingAgent)
def _store_transition_and_train(
    agent: TrainingAgent,
    obs: np.ndarray,
    action: int,
    reward: float,
    discount: float,
    next_obs: np.ndarray,
    rng: np.random.Generator,
) -> None:
    add_transition(agent.replay, obs, action, reward, discount, next_obs)
    agent.totals[0] += reward
    write_count = agent.replay.write_count[0]
    if write_count >= len(agent.batch.actions) and write_count % agent.update_interval == 0:
        sample_batch(agent.replay, agent.batch, rng)
        train_step(agent.learner, agent.batch, rng)
        for error in agent.batch.errors:
            agent.totals[1] += compute_huber_loss(error) / len(agent.batch.errors)


class ReplayLearner(BaseLearner):
    """A learner whose `train` runs `select_action` and `train_step` in one compiled loop."""

    @abstractmethod
    def build(
        self,
        model: Model,
        settings: LearnerSettings,
        parameters: np.ndarray,
        server_round: int,
        rng: np.random.Generator,
    ) -> LearnerInstance:
        """Build the learner for one round, in its initial state. The trainer then restores any stored state.

        Args:
            model: The federated model.
            settings: The run's settings.
            parameters: The global parameters, float32 of shape (parameter_count,). They must not be modified.
            server_round: The round, counted from 1.
            rng: The client's generator for this round.

        Returns:
            A `struct` for which `select_action` and `train_step` are registered. `build_policy` makes its `policy`.
        """

    def get_state(self, instance: LearnerInstance, settings: LearnerSettings) -> State:
        """Return the arrays of `instance` that persist between rounds.

        Args:
            instance: The result of `build`.
            settings: The run's settings.

        Returns:
            References to the arrays, not copies: the trainer restores a state by writing to them. The keys are stored
            in checkpoints. `written`, `episodes`, `replay` and `circuits` are reserved.
        """
        return get_policy_state(instance.policy, settings)

    def validate_state(self, state: State) -> None:
        """Validate arrays from a checkpoint or a server, whose dtypes, shapes and finiteness are already checked.

        Args:
            state: All or some of the arrays that `get_state` returns.

        Raises:
            InputError: If training cannot continue from these values.
        """
        if "square" in state:
            check_mean_square("square", state["square"])
        if "moments" in state:
            check_moments("moments", state["moments"])

    def load_pretrained_state(self, state: State, pretrained_state: State, episode_count: int) -> None:
        """Initialise a new client's state from the server's pretrained arrays.

        Args:
            state: The result of `get_state`. Its arrays are overwritten in place.
            pretrained_state: The result of `export_pretrained_state`, after validation.
            episode_count: The number of episodes in the client's first round.
        """
        for name, array in pretrained_state.items():
            state[name][:] = array

    def adapt_to_clients(self, settings: LearnerSettings, client_count: int) -> LearnerSettings:
        """Raise the learning rate, since each of more clients takes fewer steps, and their mean has less noise."""
        if not settings.reference_clients or client_count <= settings.reference_clients:
            return settings
        learning_rate = settings.learning_rate * math.sqrt(client_count / settings.reference_clients)
        return settings.model_copy(update={"learning_rate": learning_rate})

    def train(self, job: TrainingJob) -> TrainResult:
        model = job.model
        settings = job.settings
        episode_count = job.episode_count
        instance = self.build(model, settings, job.parameters, job.server_round, job.rng)
        policy = instance.policy
        learner_state = self.get_state(instance, settings)
        new_state = learner_state | {"written": np.zeros(1, np.int64), "episodes": np.zeros(1, np.int64)}
        if job.state is not None:
            _restore_state(self, new_state, job.state)
        elif job.pretrained_critic:
            pretrained_state = _decode_pretrained_state(self, job.pretrained_critic, learner_state)
            self.load_pretrained_state(learner_state, pretrained_state, episode_count)

        first_episode = int(new_state["episodes"][0])
        previous_step_count = int(new_state["written"][0])
        previous_update_count = int(policy.optimiser.step_count[0])
        env, max_step_count = job.make_environment(range(first_episode, first_episode + episode_count))
        mask_size = get_mask_size(env)
        replay_rows = _restore_replay_rows(job.state, min(previous_step_count, settings.memory), model.spec, mask_size)
        replay = ReplayBuffer(grow_buffer(replay_rows, max_step_count, settings.memory), new_state["written"])
        agent = TrainingAgent(
            learner=instance,
            replay=replay,
            batch=allocate_batch(len(model.spec.features), len(model.spec.actions), settings.batch, mask_size),
            epsilons=_compute_epsilons(settings, job.server_round, episode_count),
            pending_target_syncs=_schedule_target_syncs(settings, first_episode, episode_count),
            update_interval=settings.update_every,
            totals=np.zeros(2),
        )
        run_agent(agent, policy.batch_runner, model.spec, env, episode_count, 1, job.rng)

        step_count = int(replay.write_count[0]) - previous_step_count
        if step_count > max_step_count:  # the replay buffer was allocated for no more
            raise InputError(f"the environment took {step_count:,} steps, and declared at most {max_step_count:,}")
        new_state["episodes"] += episode_count
        new_state["replay"] = replay.rows[: replay.write_count[0]]

        update_count = int(policy.optimiser.step_count[0]) - previous_update_count
        circuit_count, shot_count = (
            policy.batch_runner.execution_counts + policy.action_runner.execution_counts
        ).tolist()
        total_reward, total_loss = agent.totals.tolist()
        metrics = TrainMetrics(
            steps=step_count,
            updates=update_count,
            circuits=circuit_count,
            shots=shot_count,
            episode_return=total_reward / episode_count,
            loss=total_loss / max(update_count, 1),
        )
        return TrainResult(policy.parameters[0], new_state, metrics)


def _restore_state(learner: ReplayLearner, state: State, stored_state: object) -> None:
    """Validate `stored_state`, except for its replay buffer, and copy it into the arrays of `state`."""
    with attribute_errors_to("the client's stored state"):
        stored_arrays = check_mapping("state", stored_state, (*state, "replay"))
        for name, array in state.items():
            array[:] = check_array_like(name, stored_arrays[name], array)
        learner.validate_state(state)


def _restore_replay_rows(stored_state: State | None, row_count: int, spec: ModelSpec, mask_size: int) -> np.ndarray:
    """Validate and return the stored replay buffer. An update samples from `row_count` rows, so it must have them."""
    shape = (row_count, STATE + 2 * (len(spec.features) + mask_size))
    if stored_state is None:
        return np.zeros(shape, np.float32)
    with attribute_errors_to("the client's stored state"):
        return check_replay_rows(stored_state["replay"], shape, len(spec.actions))


def _decode_pretrained_state(learner: ReplayLearner, data: bytes, learner_state: State) -> State:
    """Decode the result of `pretrain_critic`. Each array must match the array of that name in `learner_state`."""
    with attribute_errors_to("the server's critic"):
        pretrained_state = check_mapping("critic", unpack_value(data))
        for name, array in pretrained_state.items():
            check_choice("an array's name", name, list(learner_state))
            check_array_like(name, array, learner_state[name])
        learner.validate_state(pretrained_state)
    return pretrained_state


def _compute_epsilons(settings: LearnerSettings, server_round: int, episode_count: int) -> np.ndarray:
    """Return the exploration probability in each episode of the round."""
    initial_epsilon = max(settings.epsilon_min, settings.epsilon_decay ** (server_round - 1))
    decay = settings.epsilon_episode_decay ** np.arange(episode_count)
    return np.maximum(initial_epsilon * decay, settings.epsilon_min)


def _schedule_target_syncs(settings: LearnerSettings, first_episode: int, episode_count: int) -> np.ndarray:
    """Return whether each episode of the round starts by copying the parameters to the target parameters."""
    if not settings.target_every:
        return np.zeros(episode_count, bool)
    return (first_episode + np.arange(episode_count)) % settings.target_every == 0
