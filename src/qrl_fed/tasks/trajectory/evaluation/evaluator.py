"""The server's evaluation: it fits the problem on the reference split, and scores on the validation split."""

import hashlib
import math
from collections.abc import Sequence
from copy import copy
from functools import partial
from itertools import count
from typing import cast

import numpy as np

from qrl_fed.common.errors import InputError
from qrl_fed.common.records import DropScore, Score
from qrl_fed.common.rng import make_rng
from qrl_fed.common.workers import MapFunction
from qrl_fed.config.groups import ObjectiveSettings
from qrl_fed.config.registries import OBJECTIVES
from qrl_fed.data.frame import find_taxis_inside, fit_frame, to_trajectories
from qrl_fed.data.grid import quantise_positions
from qrl_fed.data.logs import Logs
from qrl_fed.data.trajectories import CoordinateFrame, Trajectories
from qrl_fed.qmodel.model import Model
from qrl_fed.tasks.trajectory.env.environment import GreedyRollout, run_greedy_policy, split_into_batches
from qrl_fed.tasks.trajectory.env.episode import Action
from qrl_fed.tasks.trajectory.env.features import LOOKAHEAD_FEATURE, POLICY_FEATURES, SPIKE_FEATURES
from qrl_fed.tasks.trajectory.env.spikes import copy_with_spikes
from qrl_fed.tasks.trajectory.evaluation.baselines import (
    BLIND_BASELINES,
    compute_baseline_cuts,
    compute_feature_rms,
    tune_rules,
)
from qrl_fed.tasks.trajectory.objectives.cost_table import AnyCentres, compute_overall_distance
from qrl_fed.tasks.trajectory.objectives.long_logs import fit_sampling
from qrl_fed.tasks.trajectory.objectives.metrics import SegmentTotals, compute_totals, make_empty_cuts
from qrl_fed.tasks.trajectory.objectives.objective import Objective
from qrl_fed.tasks.trajectory.objectives.problem import Problem
from qrl_fed.tasks.trajectory.objectives.problem_fitting import build_problem, fit_quantised_centres

EVALUATION_SPIKE_RATE = 0.03  # the fraction of validation points that are displaced to score DROP
DIGEST_PREFIX = "logs-"  # marks a digest of the logs as read; formats 1 and 2 hashed projected coordinates
SCORE_TOLERANCE = 1e-7  # relative; covers the rounding of another processor or another release of pyproj
MIN_COST_GAP = 1e-9  # a smaller gap between the best blind baseline and the optimum is a rounding error


def compute_metrics(objective: Objective, problem: Problem, totals: SegmentTotals, uncut: SegmentTotals) -> Score:
    """Score the segmentation with `totals`, relative to the totals `uncut` of the same trajectories with no cuts."""
    od = _compute_od(problem, totals)
    score: Score = {
        "cost": float(objective.compute_cost(problem, totals.ied, totals.segment_count, uncut)),
        "val_cr": od / _compute_od(problem, uncut),
        "od": od,
        "sse": float(totals.squared_ied),
        "cut_pct": _compute_cut_percentage(totals.segment_count, totals),
        "longest_share": float(totals.longest_share / totals.trajectory_count),
        "segments": int(totals.segment_count),
    }
    return cast(Score, {**score, **objective.compute_extra_metrics(totals)})


def fit_published_frame(reference: Logs, settings: ObjectiveSettings) -> CoordinateFrame:
    """Fit the frame that clients and the policy receive. Its origin depends only on quantised positions."""
    frame = fit_frame(quantise_positions(reference, settings.grid_km), OBJECTIVES[settings.objective].whole_logs)
    return fit_sampling(frame, reference, settings)


def _compute_od(problem: Problem, totals: SegmentTotals) -> float:
    return float(compute_overall_distance(problem.centres, totals.ied, totals.segment_count, totals.extent))


def _compute_cut_percentage(segment_count: float, totals: SegmentTotals) -> float:
    """Return the percentage of interior points that are cuts, if the trajectories of `totals` have `segment_count`."""
    cut_count = segment_count - totals.trajectory_count
    interior_point_count = totals.point_count - 2 * totals.trajectory_count
    return float(100 * cut_count / interior_point_count)


class Evaluator:
    """Scores policies against the baselines. Runs with the same data and objective settings can share one.

    Args:
        settings: The objective's settings.
        reference: The logs on which the problem is fitted and the baselines are tuned.
        validation: The logs on which policies and baselines are scored.
        mapper: A `map`, which may run in parallel.
        fitted: The frame and problem of a stored policy, to use instead of fitting them.
        unused_logs: The taxis beyond the split's limits. Only the report's ranking of clusters reads them.

    Raises:
        InputError: If the logs are too few or too uniform for any cut to lower the cost.
    """

    def __init__(
        self,
        settings: ObjectiveSettings,
        reference: Logs,
        validation: Logs,
        mapper: MapFunction = map,
        fitted: tuple[CoordinateFrame, Problem] | None = None,
        unused_logs: Logs | None = None,
    ) -> None:
        self.settings = settings
        self.objective = OBJECTIVES[settings.objective]
        self.mapper = mapper
        self.label = reference.label
        self.split_logs = reference, validation
        self.unused_logs = unused_logs
        self.frame = fitted[0] if fitted else fit_published_frame(reference, settings)
        self.reference = to_trajectories(reference, self.frame)
        self.validation = to_trajectories(validation, self.frame)
        self.taxi_counts = len(find_taxis_inside(reference, self.frame)), len(find_taxis_inside(validation, self.frame))
        split_digests = reference.compute_digest() + validation.compute_digest()
        self.digest = DIGEST_PREFIX + hashlib.sha256(split_digests.encode()).hexdigest()
        if fitted:
            self._set_problem(fitted[1])
        else:
            centres = fit_quantised_centres(reference, self.frame, settings)
            self._set_problem(build_problem(centres, self.reference, settings))

    def matches_digest(self, digest: str, score: Score) -> bool:
        """Return whether a stored run with `digest` and `score` had these reference and validation logs.

        A digest of projected coordinates cannot be recomputed, since their rounding depends on the machine. In that
        case `score` identifies the data: for any policy, its metrics are related through the size of the validation
        split, the OD of never cutting under the reference split's centres, and the price of a cut.
        """
        if digest.startswith(DIGEST_PREFIX):
            return digest == self.digest
        expected = {
            "cut_pct": _compute_cut_percentage(score["segments"], self._uncut),
            "od": score["val_cr"] * self.baselines["never"]["od"],
        }
        if self.objective.additive:
            ied = score["val_cr"] * self._uncut.ied
            expected["cost"] = self.objective.compute_cost(self.problem, ied, score["segments"], self._uncut)
        stored = cast(dict[str, float], score)
        return all(math.isclose(stored[key], value, rel_tol=SCORE_TOLERANCE) for key, value in expected.items())

    def replace_centres(self, centres: AnyCentres) -> Evaluator:
        """Return an evaluator for the same logs, with a problem and baselines rebuilt for `centres`."""
        evaluator = copy(self)
        evaluator._set_problem(build_problem(centres, self.reference, self.settings))
        return evaluator

    def _set_problem(self, problem: Problem) -> None:
        """Set `problem`, and tune and score the baselines for it."""
        self.problem = problem
        self._uncut = compute_totals(problem.centres, self.validation, make_empty_cuts(self.validation))
        if not self._uncut.ied:
            raise InputError("the validation taxis never move, so no cut can help: use more taxis")
        features = [name for name in POLICY_FEATURES if self.settings.lookahead or name != LOOKAHEAD_FEATURE]
        self.rules = tune_rules(self.objective, problem, self.reference, self.mapper, features)
        cuts = compute_baseline_cuts(self.objective, problem, self.validation, self.rules, self.mapper)
        all_totals = self.mapper(partial(compute_totals, problem.centres, self.validation), cuts.values())
        totals_by_name = dict(zip(cuts, all_totals, strict=True))
        costs = {
            name: compute_metrics(self.objective, problem, totals, self._uncut)["cost"]
            for name, totals in totals_by_name.items()
        }
        self._best_blind_cost = min(costs[name] for name in BLIND_BASELINES)
        self._optimal_cost = costs["optimum"]
        self.baselines = {name: self._build_score(totals) for name, totals in totals_by_name.items()}
        for name, rule in self.rules.items():
            self.baselines[name]["rule"] = str(rule)

    def compute_feature_rms(self, spike_rate: float = 0, names: Sequence[str] = POLICY_FEATURES) -> dict[str, float]:
        """Return the root mean square of each feature on the reference split, under the best threshold rule.

        `SPIKE_FEATURES` are measured with spikes at `spike_rate`. Scaled to clean data, they would saturate on one.
        """
        rule = self.rules["threshold"]
        rms = compute_feature_rms(self.problem, self.reference, rule, names)
        if spike_rate:
            rng = make_rng(self.settings.split_seed, "scales")
            noisy_points, _ = copy_with_spikes(self.reference.points, spike_rate, self.problem.step_km, rng)
            rms |= compute_feature_rms(self.problem, self.reference._replace(points=noisy_points), rule, SPIKE_FEATURES)
        return rms

    def _build_score(self, totals: SegmentTotals) -> Score:
        """Add `gap_closed` to the metrics. It is None if a blind baseline is already optimal."""
        score = compute_metrics(self.objective, self.problem, totals, self._uncut)
        gap = self._best_blind_cost - self._optimal_cost
        score["gap_closed"] = (self._best_blind_cost - score["cost"]) / gap if gap > MIN_COST_GAP else None
        return score

    def score_policy(
        self, model: Model, parameters: np.ndarray, problem: Problem, seed: int, server_round: int
    ) -> Score:
        """Score the greedy policy on the validation split. `seed` and `server_round` determine the shot noise."""
        rollout, totals = self._run_policy(
            model, parameters, problem, seed, server_round, observed=self.validation, clean=self.validation
        )
        score = self._build_score(totals)
        if Action.DROP.name in model.spec.actions:
            score["drop_pct"] = 100 * float(np.mean(rollout.actions == Action.DROP))
        if Action.SKIP.name in model.spec.actions:
            score["skip_pct"] = 100 * float(np.mean(rollout.actions == Action.SKIP))
        score["q_margin"] = rollout.margin_sum / rollout.decision_count
        return score

    def compute_own_od(
        self, model: Model, parameters: np.ndarray, problem: Problem, seed: int, server_round: int
    ) -> float:
        """Return the greedy policy's OD on the reference split, divided by the OD of never cutting."""
        _, totals = self._run_policy(
            model, parameters, problem, seed, server_round, observed=self.reference, clean=self.reference
        )
        return _compute_od(problem, totals) / problem.uncut_od

    def score_drops(
        self, model: Model, parameters: np.ndarray, problem: Problem, seed: int, server_round: int
    ) -> DropScore:
        """Run the greedy policy on the validation split with spikes, and score its cuts on the clean points."""
        rng = make_rng(self.settings.split_seed, "spikes")
        noisy_points, is_spike = copy_with_spikes(self.validation.points, EVALUATION_SPIKE_RATE, problem.step_km, rng)
        noisy = self.validation._replace(points=noisy_points)
        rollout, totals = self._run_policy(
            model, parameters, problem, seed, server_round, observed=noisy, clean=self.validation
        )
        is_dropped = np.roll(rollout.actions == Action.DROP, 1)  # a DROP at point j removes point j + 1
        spike_count = int(is_spike.sum())
        drop_count = int(is_dropped.sum())
        true_positives = int((is_dropped & is_spike).sum())
        return {
            **self._build_score(totals),
            "spikes": spike_count,
            "drops": drop_count,
            "precision": true_positives / drop_count if drop_count else None,
            "recall": true_positives / spike_count if spike_count else None,
        }

    def _run_policy(
        self,
        model: Model,
        parameters: np.ndarray,
        problem: Problem,
        seed: int,
        server_round: int,
        observed: Trajectories,
        clean: Trajectories,
    ) -> tuple[GreedyRollout, SegmentTotals]:
        """Run the greedy policy on `observed` in parallel batches, and total the cost of its cuts on `clean`."""

        def run_batch(
            batch_index: int, observed_batch: Trajectories, clean_batch: Trajectories
        ) -> tuple[GreedyRollout, SegmentTotals]:
            rng = make_rng(seed, "evaluate", server_round, batch_index)
            rollout = run_greedy_policy(model, parameters, problem, observed_batch, model.settings.eval_shots, rng)
            return rollout, compute_totals(problem.centres, clean_batch, rollout.actions == Action.CUT)

        if model.runs_in_lockstep:
            results = [run_batch(0, observed, clean)]
        else:
            results = list(self.mapper(run_batch, count(), split_into_batches(observed), split_into_batches(clean)))
        rollouts, batch_totals = zip(*results, strict=True)
        combined_rollout = GreedyRollout(
            actions=np.concatenate([rollout.actions for rollout in rollouts]),
            decision_count=float(sum(rollout.decision_count for rollout in rollouts)),
            margin_sum=float(sum(rollout.margin_sum for rollout in rollouts)),
        )
        return combined_rollout, SegmentTotals(*np.sum(batch_totals, axis=0))
