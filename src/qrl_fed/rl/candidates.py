"""Greedy episodes that each have their own parameter vector, environment and random generators."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from qrl_fed.config.registries import BACKENDS
from qrl_fed.qmodel.interface import Runner, forward_pairwise
from qrl_fed.qmodel.model import Model
from qrl_fed.rl.environment import Environment, get_mask_size, observe, reset, step
from qrl_fed.rl.rollout import (
    GreedyAgent,
    Rollout,
    act,
    find_best_action,
    mask_outputs,
    run_agent,
    store_recurrent_state,
)


class CandidateEpisode(NamedTuple):
    """One episode of one parameter vector."""

    parameters: np.ndarray  # float32 [parameters]
    env: Environment  # its episode 0 is run
    reset_rng: np.random.Generator
    shot_rng: np.random.Generator


class CandidateResults(NamedTuple):
    """The result of `run_candidates`."""

    returns: list[float]  # the sum of each episode's rewards
    step_count: int
    circuit_count: int
    shot_count: int


def run_candidates(model: Model, episodes: Iterable[CandidateEpisode]) -> CandidateResults:
    """Run the episodes with the training shots.

    On the compiled simulator they run one after another, so that no episode's result depends on the others. On an
    external back end they run in lockstep, so that they take one job for each step of the longest.

    Args:
        model: The model to evaluate.
        episodes: At least one episode.

    Returns:
        The returns, in the order of `episodes`, and the total counts.
    """
    if BACKENDS[str(model.settings.backend)].is_external:
        return _run_in_lockstep(model, list(episodes))
    runner = _make_runner(model, 1)
    returns = []
    step_count = 0
    for episode in episodes:
        agent = GreedyAgent(runner, episode.parameters[None], len(model.spec.actions), np.zeros(2), np.zeros(1))
        run_agent(agent, runner, model.spec, episode.env, 1, 1, episode.shot_rng, episode.reset_rng)
        returns.append(float(agent.reward_sum[0]))
        step_count += int(agent.totals[0])
    return CandidateResults(returns, step_count, *runner.execution_counts.tolist())


def _make_runner(model: Model, lane_count: int) -> Runner:
    return model.make_runner(lane_count, model.settings.shots, training=True, adaptive=model.settings.adaptive_shots)


class _EnvironmentList(NamedTuple):
    """An environment whose episode n is that of `episodes[n]`. Only an interpreted rollout can run it."""

    episodes: list[CandidateEpisode]
    returns: list[float]
    step_counts: list[int]


@get_mask_size.register(_EnvironmentList)
def _get_mask_size(env: _EnvironmentList) -> int:
    return get_mask_size(env.episodes[0].env)


@reset.register(_EnvironmentList)
def _reset_episode(env: _EnvironmentList, episode: int, rng: np.random.Generator) -> None:
    reset(env.episodes[episode].env, 0, env.episodes[episode].reset_rng)


@observe.register(_EnvironmentList)
def _observe_episode(env: _EnvironmentList, episode: int, obs: np.ndarray) -> bool:
    return observe(env.episodes[episode].env, 0, obs)


@step.register(_EnvironmentList)
def _step_episode(env: _EnvironmentList, episode: int, action: int) -> tuple[float, float, bool]:
    reward, discount, is_done = step(env.episodes[episode].env, 0, action)
    env.returns[episode] += float(reward)
    env.step_counts[episode] += 1
    return reward, discount, is_done


class _LockstepAgent(NamedTuple):
    """A greedy agent with a parameter vector for each episode."""

    runner: Runner
    parameters: np.ndarray  # float32 [episodes, parameters]
    action_count: int


@act.register(_LockstepAgent)
def _select_greedy_actions(
    agent: _LockstepAgent, rollout: Rollout, obs: np.ndarray, lane_count: int, rng: np.random.Generator
) -> None:
    forward_pairwise(agent.runner, agent.parameters[rollout.episodes[:lane_count]], obs, rng)
    mask_outputs(agent.runner.outputs, obs[len(rollout.scales) :], lane_count, lane_count)
    for lane in range(lane_count):
        rollout.actions[lane] = find_best_action(agent.runner.outputs, agent.action_count, lane)
        store_recurrent_state(rollout, agent.runner.outputs, lane)


def _run_in_lockstep(model: Model, episodes: list[CandidateEpisode]) -> CandidateResults:
    lane_count = len(episodes)
    runner = _make_runner(model, lane_count)
    agent = _LockstepAgent(runner, np.array([episode.parameters for episode in episodes]), len(model.spec.actions))
    env = _EnvironmentList(episodes, [0.0] * lane_count, [0] * lane_count)
    run_agent(agent, runner, model.spec, env, lane_count, lane_count, episodes[0].shot_rng)
    return CandidateResults(env.returns, sum(env.step_counts), *runner.execution_counts.tolist())
