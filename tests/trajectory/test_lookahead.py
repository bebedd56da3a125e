"""The feature `cut_advantage` and the reward `regret`, against an enumeration of every segmentation."""

from itertools import pairwise

import numpy as np
import pytest
from qmodel.reference import get_model, run_model
from trajectory.reference import (
    compute_centre_ieds,
    get_evaluator,
    get_longest_path,
    iter_segmentations,
    join_paths,
    run_episode,
    subsample_path,
)
from trajectory.test_routes import compute_reference_costs, make_random_case

from qrl_fed import InputError
from qrl_fed.config import build_config
from qrl_fed.config.registries import TASKS
from qrl_fed.rl.environment import reset, step
from qrl_fed.storage.migrations import load_stored_config
from qrl_fed.tasks.trajectory.env.environment import make_trajectory_env
from qrl_fed.tasks.trajectory.env.episode import Action
from qrl_fed.tasks.trajectory.env.features import FEATURES
from qrl_fed.tasks.trajectory.env.rewards import COST_WEIGHT, RewardScheme
from qrl_fed.tasks.trajectory.evaluation.baselines import collect_feature_values
from qrl_fed.tasks.trajectory.evaluation.evaluator import Evaluator
from qrl_fed.tasks.trajectory.evaluation.rules import ThresholdRule
from qrl_fed.tasks.trajectory.payload_validation import decode_problem


class TrackingCase:
    """A path of 15 points, with costs by direct integration."""

    def __init__(self):
        evaluator = get_evaluator()
        self.problem = evaluator.problem
        self.path = subsample_path(get_longest_path(evaluator.validation), 15)

    def compute_step_costs(self, path):
        return np.array([compute_centre_ieds(self.problem.centres, path[j : j + 2]) for j in range(len(path) - 1)])

    def compute_forecast(self, path):
        centres = self.problem.centres
        hours = 0.025 * self.problem.hours
        position = 1.5 * path[-1, :2] - 0.5 * path[-2, :2]
        time = path[-1, 2] + hours / 2
        centre_positions = [[np.interp(time, centres.knots, axis) for axis in centre] for centre in centres.xy.T]
        return hours * np.linalg.norm(centre_positions - position, axis=1)


class RoutesCase:
    """A path of 15 points, with costs by projection onto every edge."""

    def __init__(self):
        routes, self.path = make_random_case(0)
        self.problem = get_evaluator().problem._replace(centres=routes, price=0.15)

    def compute_step_costs(self, path):
        return compute_reference_costs(self.problem.centres, path)

    def compute_forecast(self, path):
        return self.compute_step_costs(path[-2:])[0]


@pytest.fixture(params=[TrackingCase, RoutesCase], ids=["tracking", "routes"])
def case(request):
    return request.param()


def compute_total_cost(step_costs, bounds, price):
    return sum(step_costs[first:last].sum(axis=0).min() for first, last in pairwise(bounds)) + price * (len(bounds) - 2)


def compute_reference_advantage(case, path, first, point, lookahead):
    """The forecast is one more step. A free step follows it, so that the last known point may be a cut."""
    step_costs = case.compute_step_costs(path[: point + lookahead + 1])
    if point + lookahead < len(path):
        forecast = case.compute_forecast(path[: point + lookahead + 1])
        step_costs = np.vstack([step_costs, forecast, 0 * forecast])
    price = case.problem.price
    costs = {True: [], False: []}
    for bounds in iter_segmentations(first, len(step_costs)):
        if bounds[1] >= point:
            costs[point in bounds].append(compute_total_cost(step_costs, bounds, price))
    return max((min(costs[False]) - min(costs[True]) + price) / price, 0)


@pytest.mark.parametrize("lookahead", [2, 3, 8, 32])
def test_compiled_cut_advantage_matches_enumeration(case, lookahead):
    problem = case.problem._replace(lookahead=lookahead)
    rule = ThresholdRule("segment_length", 1, 5.5 / 40)  # cuts at points 5 and 10
    (actual,) = collect_feature_values(problem, join_paths(case.path), rule, ["cut_advantage"])
    points_by_first = {0: [2, 3, 4, 5], 5: [7, 8, 9, 10], 10: [12]}
    expected = [
        compute_reference_advantage(case, case.path, first, point, lookahead)
        for first, points in points_by_first.items()
        for point in points
    ]
    assert actual == pytest.approx(expected, abs=1e-9)
    assert min(expected) < 1 < max(expected)


def test_cut_advantage_after_a_drop_uses_the_replaced_point(case):
    problem = case.problem._replace(lookahead=5)
    episode = run_episode(problem, case.path, {4: Action.DROP}, until=5)
    filtered_path = case.path.copy()
    filtered_path[5, :2] = filtered_path[4, :2]
    expected = compute_reference_advantage(case, filtered_path, 0, 5, 5)
    assert FEATURES["cut_advantage"](problem, episode) == pytest.approx(expected)
    assert expected != pytest.approx(compute_reference_advantage(case, case.path, 0, 5, 5))


@pytest.mark.parametrize("other_action", [Action.EXTEND, Action.DROP])
def test_regret_reward_is_the_rise_in_the_best_reachable_cost(case, other_action):
    problem = case.problem._replace(lookahead=4)
    step_costs = case.compute_step_costs(case.path)
    candidates = {
        tuple(bounds): compute_total_cost(step_costs, bounds, problem.price) for bounds in iter_segmentations(0, 14)
    }
    env = make_trajectory_env(
        problem, join_paths(case.path), np.zeros(1, int), [-1], [other_action, Action.CUT], 1, RewardScheme.REGRET
    )
    reset(env, 0, np.random.default_rng(0))
    regrets = []
    is_done = False
    while not is_done:
        point = env.cursors["point"][0]
        is_cut = point in (3, 6, 9, 12)
        previous_cost = min(candidates.values())
        candidates = {bounds: cost for bounds, cost in candidates.items() if (point in bounds) == is_cut}
        regrets.append((min(candidates.values()) - previous_cost) / problem.price)
        drop_reward = -0.15 if other_action == Action.DROP and not is_cut else 0
        reward, _, is_done = step(env, 0, int(is_cut))
        assert reward == pytest.approx(drop_reward - min(COST_WEIGHT * regrets[-1], 1), abs=1e-9)
    assert list(candidates) == [(0, 3, 6, 9, 12, 14)]
    assert np.count_nonzero(regrets) > 2


@pytest.mark.parametrize("entanglement", ["linear", "ring", "none"])
def test_untrained_single_layer_favours_cutting_as_cut_advantage_rises(entanglement):
    model = get_model(layers=1, entanglement=entanglement)
    states = np.full((2, 5), 0.1)
    states[:, model.spec.features.index("cut_advantage")] = 0, 0.5
    (outputs,) = run_model(model, np.zeros((1, model.parameter_count), np.float32), states)
    low_margin, high_margin = outputs[:, Action.CUT] - outputs[:, Action.EXTEND]
    assert high_margin > low_margin


def test_threshold_baseline_uses_the_lookahead_except_in_a_stored_run_without_one():
    evaluator = get_evaluator()
    stored_settings = evaluator.settings.model_dump(exclude={"lookahead"})
    old_config = load_stored_config(stored_settings, "a run of format 3")
    old_baseline, new_baseline = (
        Evaluator(config, *evaluator.split_logs).baselines["threshold"]
        for config in (old_config, old_config.model_copy(update={"lookahead": 8}))
    )
    assert old_baseline["rule"].startswith("stay_cost > ")
    assert new_baseline["rule"].startswith("cut_advantage > ")
    assert new_baseline["gap_closed"] > max(0.97, old_baseline["gap_closed"])


@pytest.mark.parametrize("lookahead", [1, 33, 2.5])
def test_invalid_lookahead_is_rejected_in_settings_and_payloads(lookahead):
    evaluator = get_evaluator()
    with pytest.raises(InputError, match="lookahead"):
        build_config(lookahead=lookahead)
    with pytest.raises(InputError, match="lookahead"):
        decode_problem(evaluator.problem.to_dict() | {"lookahead": lookahead}, evaluator.frame, evaluator.objective)


def test_cut_advantage_is_rejected_without_a_lookahead():
    with pytest.raises(InputError, match="cut_advantage needs lookahead"):
        TASKS["trajectory"].build_spec(build_config(lookahead=None))
