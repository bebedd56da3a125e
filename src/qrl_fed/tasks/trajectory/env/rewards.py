"""The reward of a step under each scheme. It is always computed on the clean trajectory, with no spikes or drops."""

import math
from enum import IntEnum

import numpy as np

from qrl_fed.data.trajectories import MAX_POINTS
from qrl_fed.jit import inlined, kernel
from qrl_fed.tasks.trajectory.env.episode import Action, Episode, advance_episode, is_done
from qrl_fed.tasks.trajectory.env.features import LOCAL_POINTS
from qrl_fed.tasks.trajectory.env.geometry import compute_centroid, compute_turn_angle, compute_variance
from qrl_fed.tasks.trajectory.env.lookahead import compute_hindsight_cost
from qrl_fed.tasks.trajectory.objectives.cost_table import compute_overall_distance, get_extent_until
from qrl_fed.tasks.trajectory.objectives.problem import Problem

# COST and, without the bonus, REGRET. The first two constants keep the action values within a readout's range of ±1.
ALIVE_BONUS = 0.05
COST_WEIGHT = 0.35
SKIP_BONUS = 0.002  # for each circuit evaluation that SKIP avoids

# DELTA_OD, with the constants of Q-RLSTC's protocol.
CUT_PENALTY = 0.12
EXTEND_PENALTY = 0.01
CUT_RATE_PENALTY = 0.03  # multiplies the fraction of points that are cuts, at the end of an episode

# SHAPED, with the constants of Q-RLSTC's technical design.
VARIANCE_WEIGHT = 0.1
TURN_WEIGHT = 0.5
SHAPED_CUT_PENALTY = 0.1
SEPARATION_WEIGHT = 0.3  # of the distance between the centroids before and after a cut
STATIONARY_RADIUS = 0.05  # in units of `Problem.km`: SKIP is correct if the last points spread less than this
CORRECT_SKIP_REWARD = 0.05  # for each skipped step
INCORRECT_SKIP_REWARD = -0.01  # likewise
DEGENERATE_PENALTY = 2  # for an episode that ends as one segment
FEW_SEGMENTS_PENALTY = 1  # for fewer than two effective segments, which is the same case

# DROP, under every scheme.
DROP_BASE_REWARD = -0.05
CORRECT_DROP_REWARD = 0.2
INCORRECT_DROP_REWARD = -0.1


class RewardScheme(IntEnum):
    COST = 0
    DELTA_OD = 1
    SHAPED = 2
    REGRET = 3
    NONE = 4  # for evaluation, which needs no reward


@kernel
def advance_with_reward(scheme: int, problem: Problem, episode: Episode, action: int) -> float:
    """Call `advance_episode`, and return the step's reward."""
    cursor = episode.cursor
    j = cursor["point"]
    first = cursor["first"]
    previous_regret = _compute_regret(episode)
    previous_od = _compute_relative_od(problem, episode)
    advance_episode(problem, episode, action)
    is_cut = action == Action.CUT
    if scheme == RewardScheme.COST:
        # Branch-free, since this runs at every training step and the action is unpredictable.
        cost = COST_WEIGHT * ((_compute_regret(episode) - previous_regret) / problem.price + is_cut)
        return ALIVE_BONUS - min(cost, 1.0) + SKIP_BONUS * (action == Action.SKIP)
    if scheme == RewardScheme.DELTA_OD:
        cut_rate = (cursor["segment_count"] - 1) / (len(episode.points) - 2) if is_done(episode) else 0.0
        od_decrease = previous_od - _compute_relative_od(problem, episode)
        return od_decrease - (CUT_PENALTY if is_cut else EXTEND_PENALTY) - CUT_RATE_PENALTY * cut_rate
    return _compute_shaped_reward(problem, episode, action, first, j)


@kernel
def advance_with_regret(problem: Problem, episode: Episode, action: int, hindsight_costs: np.ndarray) -> float:
    """Call `advance_episode`, and return the step's REGRET reward, given the output of `fill_hindsight_costs`.

    A step's regret is the rise in the best total cost that the episode can still reach. An episode's regrets add up to
    its cost minus the optimum's, so this is the objective with potential-based shaping. It charges a mistake at once.
    """
    previous_cost = compute_hindsight_cost(problem, episode, hindsight_costs)
    advance_episode(problem, episode, action)
    regret = (compute_hindsight_cost(problem, episode, hindsight_costs) - previous_cost) / problem.price
    bonus = SKIP_BONUS if action == Action.SKIP else 0.0
    return bonus - min(COST_WEIGHT * regret, 1.0)


@inlined
def get_drop_reward(is_spike: bool) -> float:
    return DROP_BASE_REWARD + (CORRECT_DROP_REWARD if is_spike else INCORRECT_DROP_REWARD)


@inlined
def _compute_regret(episode: Episode) -> float:
    """Return the IED so far, minus the IED with the best centre for each step."""
    return episode.cursor["closed_ied"] + episode.cursor["open_ied"] - episode.cursor["ied_lower_bound"]


@inlined
def _compute_relative_od(problem: Problem, episode: Episode) -> float:
    """Return the OD of the episode so far, divided by the OD of never cutting."""
    cursor = episode.cursor
    extent = get_extent_until(problem.centres, episode.points, episode.table, cursor["point"])
    ied = cursor["closed_ied"] + cursor["open_ied"]
    return compute_overall_distance(problem.centres, ied, cursor["segment_count"], extent) / problem.uncut_od


@kernel
def _compute_shaped_reward(problem: Problem, episode: Episode, action: int, first: int, j: int) -> float:
    """Return the SHAPED reward of `action`, which was taken at point j in the segment that started at `first`."""
    cursor = episode.cursor
    points = episode.points
    earliest = j + 1 - MAX_POINTS  # bounds the time of a step in a long segment
    first = max(first, earliest)
    new_variance = compute_variance(points, max(cursor["first"], earliest), cursor["point"])
    reward = VARIANCE_WEIGHT * (compute_variance(points, first, j) - new_variance) / problem.km**2
    if action == Action.CUT:
        closed_x, closed_y = compute_centroid(points, first, j)
        open_x, open_y = compute_centroid(points, j, cursor["point"])
        reward += (
            TURN_WEIGHT * compute_turn_angle(points, j) / math.pi
            - SHAPED_CUT_PENALTY
            + SEPARATION_WEIGHT * math.hypot(closed_x - open_x, closed_y - open_y) / problem.km
        )
    elif action == Action.SKIP:
        local_variance = compute_variance(points, max(j + 1 - LOCAL_POINTS, 0), j)
        is_stationary = local_variance < (STATIONARY_RADIUS * problem.km) ** 2
        reward += CORRECT_SKIP_REWARD if is_stationary else INCORRECT_SKIP_REWARD
    if is_done(episode) and cursor["segment_count"] == 1:
        reward -= DEGENERATE_PENALTY + FEW_SEGMENTS_PENALTY
    return reward
