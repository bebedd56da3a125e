"""Speculative evaluation, with which the longest episodes of a lockstep batch take two decisions in each job.

Once most episodes have ended, a job has room for each remaining state and for its successor under every action. The
next decision then needs no job. This needs a deterministic environment whose steps can be undone.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from qrl_fed.config.registries import BACKENDS
from qrl_fed.qmodel.backends.cost_estimate import JobGroup, count_scoring_jobs
from qrl_fed.qmodel.interface import Runner
from qrl_fed.qmodel.model import CircuitModel, Model, evaluate_model
from qrl_fed.qmodel.spec import ModelSpec
from qrl_fed.rl.environment import Environment, observe, step
from qrl_fed.rl.rollout import Agent, Rollout, act, check_parameters, run_agent

# Maps an episode's index to a context that restores the episode's state on exit.
EpisodeGuard = Callable[[int], AbstractContextManager[object]]


def count_speculative_lanes(model: Model, episode_count: int, shots: int) -> int:
    """Return the number of remaining episodes at which speculation starts, or 0 if it never does.

    A speculative job is no larger than the batch's first job. A recurrent model's next input depends on its output, so
    it cannot be evaluated in advance.
    """
    if not (isinstance(model, CircuitModel) and model.runs_in_lockstep) or model.spec.recurrent:
        return 0
    capacity = BACKENDS[str(model.settings.backend)].compute_job_capacity(model, shots)
    return min(episode_count, capacity) // (1 + len(model.spec.actions))


def count_speculative_jobs(model: Model, episode_steps: np.ndarray, shots: int) -> JobGroup:
    """Return an upper bound on the jobs of `run_speculative_episodes`, given each episode's maximum step count."""
    group = count_scoring_jobs(episode_steps, shots)
    lane_count = count_speculative_lanes(model, len(episode_steps), shots)
    if not lane_count:
        return group
    single_step_count = int(np.sort(episode_steps)[-lane_count - 1])  # after it, at most `lane_count` episodes remain
    job_count = single_step_count + math.ceil((group.job_count - single_step_count) / 2)
    # Episodes may end early, so any `lane_count` of them may be speculative from their first step.
    extra_evaluations = (1 + len(model.spec.actions)) * ((episode_steps + 1) // 2) - episode_steps
    evaluation_count = group.evaluation_count + int(np.sort(extra_evaluations)[-lane_count:].sum())
    return group._replace(job_count=job_count, evaluation_count=evaluation_count)


@dataclass
class _SpeculativeAgent:
    """A greedy agent. Only Python calls it, since its runner is external."""

    runner: Runner
    spec: ModelSpec
    parameters: np.ndarray  # float32 [1, parameters]
    env: Environment
    preserve_episode: EpisodeGuard
    speculative_lane_count: int
    totals: np.ndarray = field(default_factory=lambda: np.zeros(2))  # as in `GreedyAgent`
    next_outputs: dict[int, np.ndarray] = field(default_factory=dict)  # by episode, for its next decision

    def evaluate_states(self, episodes: list[int], states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the outputs for each episode's state, of shape (len(episodes), action_count)."""
        if self.next_outputs:
            outputs = np.array([self.next_outputs[episode] for episode in episodes])
            self.next_outputs = {}
            return outputs
        successors = self._find_successors(episodes) if len(episodes) <= self.speculative_lane_count else {}
        [outputs] = evaluate_model(self.runner, self.parameters, np.vstack([states, *successors.values()]), rng)
        actions = dict(zip(episodes, outputs[: len(episodes)].argmax(axis=1), strict=True))
        for (episode, action), successor_outputs in zip(successors, outputs[len(episodes) :], strict=True):
            if action == actions[episode]:
                self.next_outputs[episode] = successor_outputs
        return outputs[: len(episodes)]

    def _find_successors(self, episodes: list[int]) -> dict[tuple[int, int], np.ndarray]:
        """Return the normalised next state by episode and action, except where the action ends the episode."""
        successors = {}
        for episode in episodes:
            for action in range(len(self.spec.actions)):
                features = np.zeros(len(self.spec.features))
                with self.preserve_episode(episode):
                    _, _, is_done = step(self.env, episode, action)
                    if not is_done and observe(self.env, episode, features):
                        successors[episode, action] = self.spec.normalise_features(features[None])
        return successors


@act.register(_SpeculativeAgent)
def _select_speculative_actions(
    agent: _SpeculativeAgent, rollout: Rollout, obs: np.ndarray, lane_count: int, rng: np.random.Generator
) -> None:
    outputs = agent.evaluate_states(rollout.episodes[:lane_count].tolist(), obs[:, :lane_count].T, rng)
    rollout.actions[:lane_count] = outputs.argmax(axis=1)
    agent.totals += lane_count, np.sum(outputs[:, 0] - outputs[:, 1], dtype=float)


def run_speculative_episodes(
    model: Model,
    parameters: np.ndarray,
    env: Environment,
    episode_count: int,
    shots: int,
    rng: np.random.Generator,
    preserve_episode: EpisodeGuard,
) -> np.ndarray:
    """Run all episodes at once with the greedy policy, where `count_speculative_lanes` is positive.

    `run_greedy_episodes` documents the result and the arguments, apart from `preserve_episode`.
    """
    runner = model.make_runner(episode_count, shots, choosing=True)
    agent = _SpeculativeAgent(
        runner=runner,
        spec=model.spec,
        parameters=check_parameters(model, parameters)[None],
        env=env,
        preserve_episode=preserve_episode,
        speculative_lane_count=count_speculative_lanes(model, episode_count, shots),
    )
    run_agent(cast(Agent, agent), runner, model.spec, env, episode_count, episode_count, rng)
    return agent.totals
