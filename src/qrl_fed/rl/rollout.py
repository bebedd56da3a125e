"""The episode loop. Training, evaluation and fixed rules are all agents in it, on any environment."""

import math
from concurrent.futures import CancelledError
from typing import NamedTuple

import numpy as np

from qrl_fed.common.validation import check_array
from qrl_fed.common.workers import get_stop_flag
from qrl_fed.jit import compiled, inlined, inlined_generic, struct
from qrl_fed.jit.lanes import allocate_aligned
from qrl_fed.qmodel.interface import Runner, forward
from qrl_fed.qmodel.model import Model, select_implementation
from qrl_fed.qmodel.spec import ModelSpec
from qrl_fed.rl.environment import Environment, get_mask_size, observe, reset, step

PARALLEL_EPISODES = 32  # greedy episodes that run at once, so that the model is evaluated in batches
SHADOW_GAIN = 0.25  # scales the recurrent output to a small angle, so that it does not mask the other features
MASKED_OUTPUT = -1e30  # of a forbidden action; it is finite, so that its product with a probability of 0 is 0

Agent = tuple[object, ...]  # a `struct` for which `act` is registered


@struct
class Rollout(NamedTuple):
    """The state of the episodes in progress. Each occupies one lane, which is a column of the model's batch."""

    episodes: np.ndarray  # int64 [lanes]: the index of each lane's episode
    actions: np.ndarray  # int64 [lanes]
    recurrent_state: np.ndarray  # float32 [0 or 1, lanes]: the first input of a recurrent model's next decision
    obs: np.ndarray  # [2, features + mask_size, lanes]: a double buffer for the current and next observations
    raw_features: np.ndarray  # float64 [features + mask_size]: an observation before normalisation
    offsets: np.ndarray  # float64 [features], subtracted before scaling
    scales: np.ndarray  # float64 [features]
    bound: float  # a scaled feature x becomes bound × tanh(x / bound); 0 disables this
    stop_flag: np.ndarray  # bool [1]: set by another thread to cancel the rollout


def make_rollout(
    obs: np.ndarray, lane_count: int, scales: np.ndarray, bound: float = 0.0, recurrent: bool = False
) -> Rollout:
    """Allocate a rollout around the buffer `obs`, of shape (2, feature_count + mask_size, ≥ lane_count)."""
    episodes, actions = np.zeros((2, lane_count), np.int64)
    return Rollout(
        episodes=episodes,
        actions=actions,
        recurrent_state=np.zeros((1 if recurrent else 0, lane_count), np.float32),
        obs=obs,
        raw_features=np.zeros(obs.shape[1]),
        offsets=np.zeros(len(scales)),
        scales=scales,
        bound=bound,
        stop_flag=get_stop_flag(),
    )


def allocate_rollout(spec: ModelSpec, env: Environment, lane_count: int) -> Rollout:
    """Allocate a rollout that normalises the observations of `env` for the model that `spec` describes."""
    row_count = len(spec.features) + get_mask_size(env)
    obs = allocate_aligned(2 * row_count, lane_count).reshape(2, row_count, -1)
    rollout = make_rollout(obs, lane_count, np.array(spec.scales), spec.bound, spec.recurrent)
    rollout.offsets[:] = spec.feature_offsets
    return rollout


@inlined_generic
def act(agent: Agent, rollout: Rollout, obs: np.ndarray, lane_count: int, rng: np.random.Generator) -> None:
    """Write `rollout.actions` for the first `lane_count` columns of `obs`.

    Each column holds the features and then the action mask, if the environment has one. The loop replaces a forbidden
    action with a random allowed one, so only an agent that compares outputs needs `forward_with_masks`.
    """
    raise NotImplementedError


@inlined_generic
def record_transition(
    agent: Agent,
    obs: np.ndarray,
    action: int,
    reward: float,
    discount: float,
    next_obs: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Pass one transition to the agent. The default ignores it, which suits an agent that does not learn."""


@compiled
def run_episodes(
    agent: Agent,
    env: Environment,
    episode_count: int,
    rollout: Rollout,
    rng: np.random.Generator,
    reset_rng: np.random.Generator,
) -> None:
    """Run the first `episode_count` episodes of `env`, in batches of as many as `rollout` has lanes."""
    obs = rollout.obs[0]
    next_obs = rollout.obs[1]
    for first_episode in range(0, episode_count, len(rollout.episodes)):
        lane_count = 0
        for episode in range(first_episode, min(first_episode + len(rollout.episodes), episode_count)):
            reset(env, episode, reset_rng)
            rollout.episodes[lane_count] = episode
            rollout.recurrent_state[:, lane_count] = 0
            if read_observation(env, rollout, lane_count, obs[:, lane_count]):
                lane_count += 1
        while lane_count:
            if rollout.stop_flag[0]:
                return
            act(agent, rollout, obs, lane_count, rng)
            active_count = 0  # the episodes that continue are compacted into the first lanes
            for lane in range(lane_count):
                episode = rollout.episodes[lane]
                action = _enforce_mask(rollout.actions[lane], obs[len(rollout.scales) :, lane], rng)
                reward, discount, is_done = step(env, episode, action)
                # If there is no final observation, the last step bootstraps from its own state.
                has_next_obs = read_observation(env, rollout, lane, next_obs[:, active_count])
                bootstrap_obs = next_obs[:, active_count] if has_next_obs else obs[:, lane]
                record_transition(agent, obs[:, lane], action, reward, discount, bootstrap_obs, rng)
                rollout.episodes[active_count] = episode
                if not is_done:
                    active_count += 1
            obs, next_obs = next_obs, obs
            lane_count = active_count


@inlined
def read_observation(env: Environment, rollout: Rollout, lane: int, obs: np.ndarray) -> bool:
    """Write the lane's recurrent state, normalised features and mask to `obs`. Return False if there are none."""
    recurrent_count = len(rollout.recurrent_state)
    if not observe(env, rollout.episodes[lane], rollout.raw_features[recurrent_count:]):
        return False
    for index in range(len(rollout.scales)):
        feature = rollout.scales[index] * (rollout.raw_features[index] - rollout.offsets[index])
        if rollout.bound:
            feature = rollout.bound * math.tanh(feature / rollout.bound)
        obs[index] = rollout.recurrent_state[index, lane] if index < recurrent_count else feature
    for index in range(len(rollout.scales), len(obs)):
        obs[index] = rollout.raw_features[index]
    return True


@inlined
def _enforce_mask(action: int, mask: np.ndarray, rng: np.random.Generator) -> int:
    """Return `action` if `mask` is empty or allows it, and otherwise a uniformly random allowed action."""
    while len(mask) and not mask[action]:
        action = int(rng.random() * len(mask))
    return action


@inlined
def forward_with_masks(
    runner: Runner,
    parameters: np.ndarray,
    states: np.ndarray,
    masks: np.ndarray,
    state_count: int,
    rng: np.random.Generator,
) -> None:
    """Call `forward`, and set the outputs of forbidden actions to MASKED_OUTPUT, which no maximum or softmax selects.

    `masks` has a column for each state, and a row for each action or, if every action is allowed, no rows.
    """
    forward(runner, parameters, states, state_count, rng)
    mask_outputs(runner.outputs, masks, len(parameters) * state_count, state_count)


@inlined
def mask_outputs(outputs: np.ndarray, masks: np.ndarray, lane_count: int, state_count: int) -> None:
    """Set the outputs of forbidden actions to MASKED_OUTPUT. Lane n has the mask in column n % `state_count`."""
    for action in range(len(masks)):
        for lane in range(lane_count):
            if not masks[action, lane % state_count]:
                outputs[action, lane] = MASKED_OUTPUT


@inlined
def store_recurrent_state(rollout: Rollout, outputs: np.ndarray, lane: int) -> None:
    """Save a recurrent model's last output as an input of the lane's next decision."""
    if len(rollout.recurrent_state):
        rollout.recurrent_state[0, lane] = SHADOW_GAIN * outputs[len(outputs) - 1, lane]


@inlined
def find_best_action(outputs: np.ndarray, action_count: int, lane: int) -> int:
    """Return the argmax of `outputs[:action_count, lane]`. A tie goes to the lowest index."""
    best_action = 0
    for action in range(1, action_count):
        best_action = action if outputs[action, lane] > outputs[best_action, lane] else best_action
    return best_action


def check_parameters(model: Model, parameters: np.ndarray) -> np.ndarray:
    """Return `parameters` as the contiguous float32 array that native code reads.

    Raises:
        InputError: If its shape is not (model.parameter_count,), or an element is out of range.
    """
    check_array("the parameter vector", parameters, np.floating, (model.parameter_count,))
    return np.ascontiguousarray(parameters, np.float32)


def run_agent(
    agent: Agent,
    runner: Runner,
    spec: ModelSpec,
    env: Environment,
    episode_count: int,
    lane_count: int,
    rng: np.random.Generator,
    reset_rng: np.random.Generator | None = None,
) -> None:
    """Run episodes with an agent whose decisions come from `runner`, a runner of the model that `spec` describes.

    The environment draws from `reset_rng` if it is given, and otherwise shares the agent's `rng`.

    Raises:
        CancelledError: If the stop flag was set.
    """
    rollout = allocate_rollout(spec, env, lane_count)
    select_implementation(run_episodes, runner)(agent, env, episode_count, rollout, rng, reset_rng or rng)
    if rollout.stop_flag[0]:
        raise CancelledError


@struct
class GreedyAgent(NamedTuple):
    """An agent that always takes the action with the highest output."""

    runner: Runner
    parameters: np.ndarray  # float32 [1, parameters]
    action_count: int
    totals: np.ndarray  # float64 [2]: the number of decisions, and the sum of Q(action 0) − Q(action 1) over them
    reward_sum: np.ndarray  # float64 [1]


@act.register(GreedyAgent)
def _select_greedy_actions(
    agent: GreedyAgent, rollout: Rollout, obs: np.ndarray, lane_count: int, rng: np.random.Generator
) -> None:
    forward_with_masks(agent.runner, agent.parameters, obs, obs[len(rollout.scales) :], lane_count, rng)
    outputs = agent.runner.outputs
    for lane in range(lane_count):
        rollout.actions[lane] = find_best_action(outputs, agent.action_count, lane)
        store_recurrent_state(rollout, outputs, lane)
        agent.totals[0] += 1
        agent.totals[1] = agent.totals[1] + outputs[0, lane] - outputs[1, lane]


@record_transition.register(GreedyAgent)
def _add_reward(
    agent: GreedyAgent,
    obs: np.ndarray,
    action: int,
    reward: float,
    discount: float,
    next_obs: np.ndarray,
    rng: np.random.Generator,
) -> None:
    agent.reward_sum[0] += reward


def run_greedy_episodes(
    model: Model,
    parameters: np.ndarray,
    env: Environment,
    episode_count: int,
    shots: int,
    rng: np.random.Generator,
    lanes: int = PARALLEL_EPISODES,
) -> np.ndarray:
    """Run episodes with the greedy policy. The environment records their results.

    Args:
        model: The model to evaluate.
        parameters: Its parameters, of shape (parameter_count,).
        env: An environment that supports `lanes` episodes in progress at once.
        episode_count: The number of episodes to run.
        shots: The shots of each evaluation, or 0 for exact values.
        rng: The generator for the environment and for shots.
        lanes: The number of episodes to run at once.

    Returns:
        `GreedyAgent.totals`, float64 of shape (2,).
    """
    runner = model.make_runner(lanes, shots, choosing=True)
    parameters = check_parameters(model, parameters)[None]
    agent = GreedyAgent(runner, parameters, len(model.spec.actions), np.zeros(2), np.zeros(1))
    run_agent(agent, runner, model.spec, env, episode_count, lanes, rng)
    return agent.totals
