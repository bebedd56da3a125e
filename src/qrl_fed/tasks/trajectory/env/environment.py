"""Trajectory segmentation as an environment. An episode is one trajectory, and a step is one decision."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from qrl_fed.data.trajectories import Trajectories
from qrl_fed.jit import inlined, spliced, struct
from qrl_fed.qmodel.model import Model
from qrl_fed.rl.environment import observe, reset, step
from qrl_fed.rl.rollout import PARALLEL_EPISODES, run_greedy_episodes
from qrl_fed.rl.speculation import count_speculative_lanes, run_speculative_episodes
from qrl_fed.tasks.trajectory.env.episode import (
    CURSOR_DTYPE,
    Action,
    Episode,
    advance_episode,
    allocate_lookahead_costs,
    begin_episode,
    can_drop,
    get_repeat_count,
    is_done,
)
from qrl_fed.tasks.trajectory.env.features import compute_feature, get_feature_id
from qrl_fed.tasks.trajectory.env.lookahead import fill_hindsight_costs
from qrl_fed.tasks.trajectory.env.rewards import RewardScheme, advance_with_regret, advance_with_reward, get_drop_reward
from qrl_fed.tasks.trajectory.env.spec_validation import validate_trajectory_spec
from qrl_fed.tasks.trajectory.env.spikes import add_spikes
from qrl_fed.tasks.trajectory.objectives.problem import Problem

MAX_TABLE_BYTES = 2**28  # for the cost tables of one `run_greedy_policy`; long trajectories get fewer lanes
UNUSED_FEATURE_ID = -1  # `compute_feature` returns 0 for it


@struct
class TrajectoryEnv(NamedTuple):
    """A vectorised environment, in which each lane runs one episode at a time.

    Each lane has a slot with its own copy of the points, which spikes and DROP modify. If those modifications would
    affect the reward, one extra slot applies the same actions to the clean points, and the reward is computed there.
    """

    problem: Problem
    trajectories: Trajectories
    order: np.ndarray  # int64 (episode_count,): the trajectory of each episode
    feature_ids: np.ndarray  # int64 (feature_count,)
    output_actions: np.ndarray  # int64 (action_count,): the Action of each model output
    reward_scheme: int  # a RewardScheme
    discount: float
    spike_rate: float  # the probability that a point is displaced
    applied_actions: np.ndarray  # int8 (point_count,): the action that took effect at each point
    # Scratch space.
    lane_count: int
    points: np.ndarray  # float64 (slot_count, max_point_count, 3)
    is_spike: np.ndarray  # bool (max_point_count,)
    tables: np.ndarray  # (slot_count, max_point_count, row_count, column_count)
    lookahead_costs: np.ndarray  # as in `Episode`
    hindsight_costs: np.ndarray  # float64 (max_point_count, column_count); it has no rows unless under REGRET
    cursors: np.ndarray  # CURSOR_DTYPE (slot_count,)


def make_trajectory_env(
    problem: Problem,
    trajectories: Trajectories,
    order: np.ndarray,
    feature_ids: Sequence[int],
    actions: Iterable[Action],
    lane_count: int,
    reward_scheme: RewardScheme = RewardScheme.NONE,
    discount: float = 1.0,
    spike_rate: float = 0.0,
) -> TrajectoryEnv:
    """Allocate an environment. `lane_count` must be 1 unless `reward_scheme` is NONE."""
    output_actions = np.array(list(actions), np.int64)
    max_point_count = np.diff(trajectories.offsets).max()
    lane_count = min(lane_count, len(order))
    slot_count = lane_count
    if reward_scheme != RewardScheme.NONE and (spike_rate > 0 or Action.DROP in output_actions):
        slot_count += 1
    cursors = np.zeros(slot_count, CURSOR_DTYPE)
    cursors["trajectory"] = -1
    lookahead_costs = allocate_lookahead_costs(problem)
    hindsight_row_count = max_point_count if reward_scheme == RewardScheme.REGRET else 0
    return TrajectoryEnv(
        problem=problem,
        trajectories=trajectories,
        order=order,
        feature_ids=np.array(feature_ids, np.int64),
        output_actions=output_actions,
        reward_scheme=reward_scheme.value,
        discount=float(discount),
        spike_rate=float(spike_rate),
        applied_actions=np.zeros(len(trajectories.points), np.int8),
        lane_count=lane_count,
        points=np.empty((slot_count, max_point_count, 3)),
        is_spike=np.zeros(max_point_count, bool),
        tables=problem.centres.allocate_tables(slot_count, max_point_count),
        lookahead_costs=lookahead_costs,
        hindsight_costs=np.empty((hindsight_row_count, lookahead_costs.shape[1])),
        cursors=cursors,
    )


def get_feature_and_action_ids(model: Model) -> tuple[list[int], list[Action]]:
    """Return `feature_ids` and `actions` for `make_trajectory_env`. A feature that reaches no output is skipped."""
    spec = model.spec
    validate_trajectory_spec(spec)
    feature_ids = [
        get_feature_id(name) if index in model.live_features else UNUSED_FEATURE_ID
        for index, name in enumerate(spec.features)
        if index >= spec.recurrent
    ]
    return feature_ids, [Action[name] for name in spec.actions]


@spliced
def _get_episode_view(env: TrajectoryEnv, episode: int, slot_offset: int) -> Episode:
    """Return views of an episode's slot: the observed one if `slot_offset` is 0, and the clean one if it is 1."""
    trajectory = env.order[episode]
    slot = episode % env.lane_count + slot_offset
    begin, end = env.trajectories.offsets[trajectory], env.trajectories.offsets[trajectory + 1]
    points = env.points[slot, : end - begin]
    return Episode(points, env.tables[slot], env.lookahead_costs, env.applied_actions[begin:end], env.cursors[slot])


@reset.register(TrajectoryEnv)
def _reset(env: TrajectoryEnv, episode: int, rng: np.random.Generator) -> None:
    for slot_offset in range(1 + len(env.cursors) - env.lane_count):
        spike_rate = env.spike_rate if slot_offset == 0 else 0.0
        _reset_slot(env, _get_episode_view(env, episode, slot_offset), env.order[episode], spike_rate, rng)
    if env.reward_scheme == RewardScheme.REGRET:
        clean = _get_episode_view(env, episode, len(env.cursors) - env.lane_count)
        fill_hindsight_costs(env.problem, clean, env.hindsight_costs)


@inlined
def _reset_slot(
    env: TrajectoryEnv, view: Episode, trajectory: int, spike_rate: float, rng: np.random.Generator
) -> None:
    cursor = view.cursor
    # The slot's points and table are reused if they belong to this trajectory and are unmodified.
    if cursor["trajectory"] != trajectory or cursor["drop_count"] or spike_rate:
        cursor["trajectory"] = trajectory
        cursor["filled_rows"] = 0
        for j in range(len(view.points)):
            for column in range(3):
                view.points[j, column] = env.trajectories.points[env.trajectories.offsets[trajectory] + j, column]
    if spike_rate:
        add_spikes(view.points, spike_rate, env.problem.step_km, env.is_spike, rng)
    begin_episode(env.problem, view, cursor["filled_rows"])


@observe.register(TrajectoryEnv)
def _observe(env: TrajectoryEnv, episode: int, obs: np.ndarray) -> bool:
    observed = _get_episode_view(env, episode, 0)
    if is_done(observed):
        return False
    for index in range(len(env.feature_ids)):
        obs[index] = compute_feature(env.feature_ids[index], env.problem, observed)
    return True


@step.register(TrajectoryEnv)
def _step(env: TrajectoryEnv, episode: int, output: int) -> tuple[float, float, bool]:
    clean_offset = len(env.cursors) - env.lane_count  # 0 if there is no clean slot, so both views are the same
    observed = _get_episode_view(env, episode, 0)
    clean = _get_episode_view(env, episode, clean_offset)
    action = env.output_actions[output]
    reward = 0.0
    discount = 1.0
    if action == Action.DROP and not can_drop(env.problem, observed):
        action = Action.EXTEND.value
        reward = get_drop_reward(False)
    elif action == Action.DROP:
        reward = get_drop_reward(env.is_spike[observed.cursor["point"] + 1])
    for _ in range(get_repeat_count(action)):
        if not is_done(observed):
            if env.reward_scheme != RewardScheme.NONE:
                clean_action = Action.EXTEND.value if action == Action.DROP else action
                reward += discount * _advance_clean_episode(env, clean, clean_action)
                discount *= env.discount
            if clean_offset or env.reward_scheme == RewardScheme.NONE:
                advance_episode(env.problem, observed, action)
    # Under DELTA_OD and SHAPED the end of the log terminates the episode. Under the other schemes it truncates it.
    if is_done(observed) and (env.reward_scheme == RewardScheme.DELTA_OD or env.reward_scheme == RewardScheme.SHAPED):
        discount = 0.0
    return reward, discount, is_done(observed)


@inlined
def _advance_clean_episode(env: TrajectoryEnv, clean: Episode, action: int) -> float:
    """Apply `action`, and return its reward."""
    if env.reward_scheme == RewardScheme.REGRET:
        return advance_with_regret(env.problem, clean, action, env.hindsight_costs)
    return advance_with_reward(env.reward_scheme, env.problem, clean, action)


class GreedyRollout(NamedTuple):
    actions: np.ndarray  # int8 (point_count,): the action that took effect at each point
    decision_count: float  # the number of model evaluations
    margin_sum: float  # the sum of Q(EXTEND) − Q(CUT) over them


def run_greedy_policy(
    model: Model,
    parameters: np.ndarray,
    problem: Problem,
    trajectories: Trajectories,
    shots: int,
    rng: np.random.Generator,
) -> GreedyRollout:
    """Run one episode of the greedy policy on each of `trajectories`. With `shots` = 0, readouts are exact."""
    order = np.arange(len(trajectories.offsets) - 1)
    table_bytes = problem.centres.allocate_tables(1).nbytes * int(np.diff(trajectories.offsets).max())
    lane_count = min(max(MAX_TABLE_BYTES // table_bytes, 1), PARALLEL_EPISODES)
    if model.runs_in_lockstep:
        lane_count = len(order)
    feature_ids, actions = get_feature_and_action_ids(model)
    env = make_trajectory_env(problem, trajectories, order, feature_ids, actions, lane_count)
    if count_speculative_lanes(model, len(order), shots):
        preserve_episode = partial(_preserve_episode, env)
        totals = run_speculative_episodes(model, parameters, env, len(order), shots, rng, preserve_episode)
    else:
        totals = run_greedy_episodes(model, parameters, env, len(order), shots, rng, lane_count)
    return GreedyRollout(env.applied_actions, *totals)


@contextmanager
def _preserve_episode(env: TrajectoryEnv, episode: int) -> Iterator[None]:
    """Undo the steps that are taken within the context. Each episode of `env` must have its own slot."""
    view = _get_episode_view(env, episode, 0)
    arrays = [array for array in view if isinstance(array, np.ndarray)] + [env.cursors[episode : episode + 1]]
    copies = [array.copy() for array in arrays]
    yield
    for array, original in zip(arrays, copies, strict=True):
        array[:] = original


def split_into_batches(trajectories: Trajectories, batch_size: int = PARALLEL_EPISODES) -> list[Trajectories]:
    """Split `trajectories` into consecutive batches, whose points are views."""
    points, offsets = trajectories
    batches = []
    for first in range(0, len(offsets) - 1, batch_size):
        batch_offsets = offsets[first : first + batch_size + 1]
        batches.append(Trajectories(points[batch_offsets[0] : batch_offsets[-1]], batch_offsets - batch_offsets[0]))
    return batches
