"""Rules that cut at a threshold on one feature, and the loop that runs many of them on each cost table."""

from collections.abc import Sequence
from concurrent.futures import CancelledError
from typing import NamedTuple

import numpy as np

from qrl_fed.common.workers import get_stop_flag
from qrl_fed.data.trajectories import Trajectories
from qrl_fed.jit import compiled, kernel, struct
from qrl_fed.tasks.trajectory.env.episode import (
    CURSOR_DTYPE,
    Action,
    Episode,
    allocate_lookahead_costs,
    apply_action,
    begin_episode,
    is_done,
    move_cursor,
)
from qrl_fed.tasks.trajectory.env.features import compute_feature, get_feature_id
from qrl_fed.tasks.trajectory.objectives.problem import Problem


class ThresholdRule(NamedTuple):
    """Cuts where `sign` × the value of `feature` > `threshold`."""

    feature: str
    sign: float
    threshold: float

    def __str__(self) -> str:
        comparison = ">" if self.sign > 0 else "<"
        return f"{self.feature} {comparison} {self.sign * self.threshold:.4g}"


@struct
class RuleRollout(NamedTuple):
    """The inputs, results and scratch space of `run_rules`."""

    feature_ids: np.ndarray  # int64 (rule_count, feature_count): each rule's feature, then the recorded features
    signs: np.ndarray  # float64 (rule_count,)
    thresholds: np.ndarray  # float64 (rule_count,)
    # The results.
    ied: np.ndarray  # float64 (rule_count,): summed over the trajectories
    segment_counts: np.ndarray  # float64 (rule_count,): likewise
    actions: np.ndarray  # int8 (point_count,): those of the last rule
    values: np.ndarray  # float64 (point_count, feature_count): the features at each decision, if there is one rule
    decision_count: np.ndarray  # int64 (1,): the number of valid rows in `values`
    # Scratch space, as in `Episode`.
    table: np.ndarray
    lookahead_costs: np.ndarray
    cursors: np.ndarray  # CURSOR_DTYPE (1,)


def run_rules(
    problem: Problem, trajectories: Trajectories, rules: Sequence[ThresholdRule], recorded_features: Sequence[str] = ()
) -> RuleRollout:
    """Run one episode of each rule on each trajectory.

    Args:
        problem: The problem.
        trajectories: The trajectories to cut.
        rules: The rules.
        recorded_features: The features that `RuleRollout.values` holds after the rule's own.

    Returns:
        The rollout, with its results.

    Raises:
        CancelledError: If the stop flag was set.
    """
    point_count = len(trajectories.points)
    rollout = RuleRollout(
        feature_ids=np.array([[get_feature_id(name) for name in (rule.feature, *recorded_features)] for rule in rules]),
        signs=np.array([rule.sign for rule in rules], float),
        thresholds=np.array([rule.threshold for rule in rules], float),
        ied=np.zeros(len(rules)),
        segment_counts=np.zeros(len(rules)),
        actions=np.empty(point_count, np.int8),
        values=np.empty((point_count, 1 + len(recorded_features))),
        decision_count=np.zeros(1, np.int64),
        table=problem.centres.allocate_tables(np.diff(trajectories.offsets).max()),
        lookahead_costs=allocate_lookahead_costs(problem),
        cursors=np.zeros(1, CURSOR_DTYPE),
    )
    stop_flag = get_stop_flag()
    _run_trajectories(problem, trajectories, rollout, stop_flag)
    if stop_flag[0]:
        raise CancelledError
    return rollout


@compiled
def _run_trajectories(
    problem: Problem, trajectories: Trajectories, rollout: RuleRollout, stop_flag: np.ndarray
) -> None:
    """Run every rule on one trajectory before the next trajectory, so that each cost table is filled once."""
    for trajectory in range(len(trajectories.offsets) - 1):
        if stop_flag[0]:
            return
        _run_trajectory(problem, trajectories, trajectory, rollout)


@kernel
def _run_trajectory(problem: Problem, trajectories: Trajectories, trajectory: int, rollout: RuleRollout) -> None:
    begin, end = trajectories.offsets[trajectory], trajectories.offsets[trajectory + 1]
    cursor = rollout.cursors[0]
    points = trajectories.points[begin:end]
    episode = Episode(points, rollout.table, rollout.lookahead_costs, rollout.actions[begin:end], cursor)
    cursor["filled_rows"] = 0
    decision = rollout.decision_count[0]
    for rule in range(len(rollout.signs)):
        decision = rollout.decision_count[0]
        begin_episode(problem, episode, cursor["filled_rows"])
        while not is_done(episode):
            values = rollout.values[decision]
            for index in range(len(values)):
                values[index] = compute_feature(rollout.feature_ids[rule, index], problem, episode)
            decision += 1
            is_cut = rollout.signs[rule] * values[0] > rollout.thresholds[rule]
            apply_action(problem, episode, Action.CUT.value if is_cut else Action.EXTEND.value)
            while not move_cursor(problem, episode):
                pass
        rollout.ied[rule] += cursor["closed_ied"] + cursor["open_ied"]
        rollout.segment_counts[rule] += cursor["segment_count"]
    rollout.decision_count[0] = decision
