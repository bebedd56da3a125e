"""Baselines that need no training. Each rule is a threshold on one feature, tuned on the reference split."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from qrl_fed.common.workers import MapFunction
from qrl_fed.data.trajectories import Trajectories
from qrl_fed.tasks.trajectory.env.episode import Action
from qrl_fed.tasks.trajectory.env.features import POLICY_FEATURES, SEGMENT_LENGTH_SCALE
from qrl_fed.tasks.trajectory.evaluation.rules import ThresholdRule, run_rules
from qrl_fed.tasks.trajectory.objectives.metrics import SegmentTotals, compute_totals, make_empty_cuts
from qrl_fed.tasks.trajectory.objectives.objective import Objective
from qrl_fed.tasks.trajectory.objectives.problem import Problem
from qrl_fed.tasks.trajectory.objectives.traclus import compute_traclus_cuts

BLIND_BASELINES = ("never", "always", "random", "uniform")  # they ignore the taxi's positions

CUT_RATES = np.geomspace(0.003, 0.9, 24)  # the fractions of decisions at which the candidate thresholds cut
SAMPLE_POINTS = 12_000  # the approximate size of the sample on which every feature is screened
COARSE_STRIDE = 3  # screening tries every third threshold of a grid
FINALIST_COUNT = 3  # grids that are then searched on the whole reference split
SEARCH_RADIUS = 4  # thresholds on each side of a finalist's best coarse threshold
REFINEMENT_POINTS = 9  # from one neighbour of the best threshold to the other, inclusive
ROUNDING_TOLERANCE = 1e-9  # the greedy rule ignores a smaller decrease of OD
RULE_BATCH_COUNT = 2  # batches of rules that are evaluated in parallel; each fills the cost tables again


def tune_rules(
    objective: Objective,
    problem: Problem,
    reference: Trajectories,
    mapper: MapFunction = map,
    features: Sequence[str] = POLICY_FEATURES,
) -> dict[str, ThresholdRule]:
    """Return the rule of each rule-based baseline, with the threshold that minimises its cost on `reference`.

    The baseline "threshold" may use any of `features`.
    """
    tuner = _make_tuner(objective, problem, reference, mapper)
    segment_lengths = np.unique(np.rint(2 / CUT_RATES))
    uniform_rule = tuner.select_best_rule(
        [ThresholdRule("segment_length", 1, (length + 0.5) / SEGMENT_LENGTH_SCALE) for length in segment_lengths]
    )
    return {
        "always": ThresholdRule("step", 1, -1),
        "random": tuner.select_best_rule([ThresholdRule("coin", -1, -rate) for rate in CUT_RATES]),
        "uniform": uniform_rule,
        "threshold": tuner.search_thresholds(features, uniform_rule),
        "greedy": ThresholdRule("od_saved", 1, ROUNDING_TOLERANCE),
    }


class _RuleTuner(NamedTuple):
    objective: Objective
    problem: Problem
    reference: Trajectories
    uncut: SegmentTotals  # of `reference`
    mapper: MapFunction

    def compute_costs(self, rules: list[ThresholdRule]) -> np.ndarray:
        """Return the cost of each rule on `reference`, of shape (rule_count,)."""
        batches = [rules[start::RULE_BATCH_COUNT] for start in range(min(RULE_BATCH_COUNT, len(rules)))]
        costs = np.empty(len(rules))
        for start, rollout in enumerate(self.mapper(partial(run_rules, self.problem, self.reference), batches)):
            batch_costs = self.objective.compute_cost(self.problem, rollout.ied, rollout.segment_counts, self.uncut)
            costs[start::RULE_BATCH_COUNT] = batch_costs
        return costs

    def select_best_rule(self, rules: list[ThresholdRule]) -> ThresholdRule:
        return rules[int(self.compute_costs(rules).argmin())]

    def search_thresholds(self, features: Sequence[str], behaviour_rule: ThresholdRule) -> ThresholdRule:
        """Search each feature and sign from coarse to fine. The grids are quantiles under `behaviour_rule`."""
        sample = _subsample_trajectories(self.reference)
        grids = _build_threshold_grids(features, collect_feature_values(self.problem, sample, behaviour_rule, features))

        coarse_grids = [grid[::COARSE_STRIDE] for grid in grids]
        sample_tuner = _make_tuner(self.objective, self.problem, sample, self.mapper)
        coarse_costs = sample_tuner.compute_costs([rule for grid in coarse_grids for rule in grid])
        costs_by_grid = np.split(coarse_costs, np.cumsum([len(grid) for grid in coarse_grids[:-1]]))
        finalists = sorted(zip(grids, costs_by_grid, strict=True), key=lambda pair: pair[1].min())[:FINALIST_COUNT]

        candidates = []
        for grid, costs in finalists:
            candidates += _get_neighbours(grid, COARSE_STRIDE * int(costs.argmin()), SEARCH_RADIUS)
        best_rule = self.select_best_rule(candidates)

        best_grid = next(grid for grid, _ in finalists if best_rule in grid)
        neighbours = _get_neighbours(best_grid, best_grid.index(best_rule), radius=1)
        thresholds = np.linspace(neighbours[0].threshold, neighbours[-1].threshold, REFINEMENT_POINTS)[1:-1]
        refined_rules = [best_rule._replace(threshold=threshold) for threshold in thresholds]
        return self.select_best_rule([best_rule, *refined_rules])


def _make_tuner(objective: Objective, problem: Problem, reference: Trajectories, mapper: MapFunction) -> _RuleTuner:
    uncut = compute_totals(problem.centres, reference, make_empty_cuts(reference))
    return _RuleTuner(objective, problem, reference, uncut, mapper)


def _build_threshold_grids(features: Sequence[str], feature_values: np.ndarray) -> list[list[ThresholdRule]]:
    """For each of `features` and each sign, return the rules that cut at `CUT_RATES`, by rising threshold."""
    grids = []
    for feature, values in zip(features, feature_values, strict=True):
        for sign in (1, -1):
            thresholds = np.unique(np.quantile(sign * values, 1 - CUT_RATES))
            grids.append([ThresholdRule(feature, sign, threshold) for threshold in thresholds])
    return grids


def _get_neighbours(grid: list[ThresholdRule], index: int, radius: int) -> list[ThresholdRule]:
    return grid[max(index - radius, 0) : index + radius + 1]


def _subsample_trajectories(trajectories: Trajectories) -> Trajectories:
    """Select evenly spaced trajectories with about `SAMPLE_POINTS` points in total."""
    stride = -(-len(trajectories.points) // SAMPLE_POINTS)  # ceiling division
    paths = np.split(trajectories.points, trajectories.offsets[1:-1])[::stride]
    return Trajectories(np.concatenate(paths), np.cumsum([0, *map(len, paths)]))


def compute_baseline_cuts(
    objective: Objective,
    problem: Problem,
    trajectories: Trajectories,
    rules: dict[str, ThresholdRule],
    mapper: MapFunction = map,
) -> dict[str, np.ndarray]:
    """Return the cuts of every baseline by name: never cutting, each of `rules`, TRACLUS and the optimum."""
    rule_cuts = mapper(partial(compute_rule_cuts, problem, trajectories), rules.values())
    return {
        "never": make_empty_cuts(trajectories),
        **dict(zip(rules, rule_cuts, strict=True)),
        "traclus": compute_traclus_cuts(trajectories, problem.capped),
        "optimum": objective.find_optimal_cuts(problem, trajectories),
    }


def compute_rule_cuts(problem: Problem, trajectories: Trajectories, rule: ThresholdRule) -> np.ndarray:
    return run_rules(problem, trajectories, [rule]).actions == Action.CUT


def collect_feature_values(
    problem: Problem, trajectories: Trajectories, rule: ThresholdRule, names: Sequence[str] = POLICY_FEATURES
) -> np.ndarray:
    """Return the values of the features `names` while `rule` acts, of shape (feature_count, decision_count)."""
    rollout = run_rules(problem, trajectories, [rule], names)
    return np.ascontiguousarray(rollout.values[: rollout.decision_count[0], 1:].T)


def compute_feature_rms(
    problem: Problem, reference: Trajectories, rule: ThresholdRule, names: Sequence[str]
) -> dict[str, float]:
    """Return the root mean square of each feature over the decisions of `rule`. Non-finite values count as 0."""
    values = np.nan_to_num(collect_feature_values(problem, reference, rule, names), posinf=0, neginf=0)
    return dict(zip(names, np.sqrt(np.square(values).mean(axis=1)).tolist(), strict=True))
