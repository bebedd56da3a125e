"""The values, causality and selection of the features."""

import numpy as np
import pytest
from trajectory.reference import (
    IED_OBJECTIVES,
    compute_segment_ieds,
    get_evaluator,
    get_longest_path,
    make_two_centre_problem,
    make_x_axis_path,
    run_episode,
)

from qrl_fed import InputError
from qrl_fed.config import build_config
from qrl_fed.tasks.trajectory.env.episode import Action
from qrl_fed.tasks.trajectory.env.features import (
    FEATURE_SETS,
    NON_CAUSAL_FEATURES,
    POLICY_FEATURES,
    compute_feature,
    get_feature_id,
    select_features,
)
from qrl_fed.tasks.trajectory.env.geometry import HILBERT_ORDER, compute_hilbert_position
from qrl_fed.tasks.trajectory.objectives.cost_table import fill_table
from qrl_fed.tasks.trajectory.server import build_trajectory_spec

CUT_ACTIONS = dict.fromkeys([4, 15], Action.CUT)


def compute_features(problem, path, point, actions=CUT_ACTIONS):
    """Return every feature at `point`. The entire table is filled, so that a feature could read later points."""
    episode = run_episode(problem, path, actions, until=point)
    fill_table(problem.centres, path, episode.table)
    return {name: compute_feature(get_feature_id(name), problem, episode) for name in POLICY_FEATURES}


def get_problem_and_path(objective):
    evaluator = get_evaluator(objective)
    return evaluator.problem, get_longest_path(evaluator.validation)[::3][:40].copy()


@pytest.mark.parametrize("point", [2, 6, 25])
@pytest.mark.parametrize("objective", IED_OBJECTIVES)
def test_only_detour_and_cut_advantage_depend_on_points_after_next_point(objective, point):
    problem, path = get_problem_and_path(objective)
    modified_path = path.copy()
    modified_path[point + 2 :] += [30, -20, 0.5]
    ignored = {"detour": 0, "cut_advantage": 0}
    assert compute_features(problem, modified_path, point) | ignored == compute_features(problem, path, point) | ignored
    modified_path[point + 2] = path[point + 2]  # both need this point, and a cut cannot take effect before it
    assert compute_features(problem, modified_path, point) == compute_features(problem, path, point)
    modified_path[point + 1, 0] += 30
    assert compute_features(problem, modified_path, point) != compute_features(problem, path, point)


def test_only_non_causal_features_depend_on_trajectory_length():
    problem, path = get_problem_and_path("tracking")
    expected = compute_features(problem, path, 20)
    truncated = compute_features(problem, path[:30], 20)
    assert {name for name in expected if expected[name] != truncated[name]} == NON_CAUSAL_FEATURES


@pytest.mark.parametrize("objective", IED_OBJECTIVES)
def test_stationary_taxi_has_finite_features(objective):
    problem, path = get_problem_and_path(objective)
    path[:, :2] = path[0, :2]
    assert np.isfinite([list(compute_features(problem, path, point).values()) for point in (2, 17, 37)]).all()


def test_only_expert_od_and_own_od_are_constant():
    path = make_x_axis_path(np.arange(40) / 4) + np.random.default_rng(0).normal(0, [1, 1, 0], (40, 3))
    states = [compute_features(make_two_centre_problem(), path, point) for point in (3, 8, *range(17, 38))]
    assert {name for name in POLICY_FEATURES if len({state[name] for state in states}) == 1} == {"expert_od", "own_od"}


@pytest.mark.parametrize("objective", IED_OBJECTIVES)
def test_od_features_equal_running_od_after_next_point(objective):
    problem, path = get_problem_and_path(objective)
    state = compute_features(problem, path, 25)
    for name, cuts in (("od_if_cut", [4, 15, 25]), ("od_if_extended", [4, 15])):
        ieds = compute_segment_ieds(problem.centres, path[:27], cuts)
        od = np.mean(ieds) if objective == "paper" else sum(ieds) / (path[26, 2] - path[0, 2])
        assert state[name] == pytest.approx(od / problem.uncut_od)


def test_features_match_hand_calculation():
    """The segment 2..6 belongs to the centre at 0, and the next point is 9 km from it and 1 km from the second."""
    state = compute_features(
        make_two_centre_problem(), make_x_axis_path([1, 1, 1, 1, 1, 1, 7, 9, 9, 9, 9]), 6, {2: Action.CUT}
    )
    expected = {
        "centroid_distance": (9 - 1) / 4,
        "local_variance": np.std([1, 1, 1, 7, 9]) / 4,
        "segment_length": 5 / 40,
        "progress": 6 / 10,
        "segment_count": 2 / 50,
        "extend_cost": (8 - 2) / 20,
        "least_distance": 1 / 4,
        "angle_spread": 0,
        "expert_od": 0.5,
        "length_behind": 5 / 11,
        "length_ahead": 4 / 11,
        "curvature_gradient": 0,
        "boundary_density": 0.97**4 / 10,
        "jump": 2 / 10,
        # After 0.25 h at x = 9, the IED is 15 + 2.25 without a cut and 2 + 0.25 with one. The open IED is 7.
        "stay_cost": (17.25 - 2.25 - 7) / 20,
        # To point 8 and 0.25 h more, the IED is 15 + 9 + 2.25 without a cut, and 7 + 2 + 1 + 0.25 with one.
        "cut_advantage": (26.25 - 10.25) / 20,
        "od_if_cut": (2 + 7 + 2) / 7 / 2,
        "od_if_extended": (2 + 15) / 7 / 2,
        "od_saved": 6 / 7 / 2,
        "own_od": 1,
        "detour": 0,
        "segment_ied": 15 / (2 * 10),
        "step": 6 / 500,
        "hilbert_first": compute_hilbert_position(0.1, 0),
        "hilbert_here": compute_hilbert_position(0.9, 0),
    }
    assert state == pytest.approx(expected)


def test_shape_features_match_hand_calculation():
    """The path has three steps east, and then turns north."""
    path = np.column_stack([[0, 1, 2, 3, 3, 3], [0, 0, 0, 0, 1, 2], range(6)]).astype(float)
    state = compute_features(make_two_centre_problem(), path, 3, {})
    assert state["detour"] == 0
    assert compute_features(make_two_centre_problem(), path, 2, {})["detour"] == pytest.approx((2 - 2**0.5) / 10)
    assert (state["curvature_gradient"], state["angle_spread"]) == pytest.approx((0.5, 1 - 10**0.5 / 4))


def test_hilbert_curve_visits_each_cell_once_in_unit_steps():
    side = 16
    cells = np.array(list(np.ndindex(side, side)))
    positions = np.array([compute_hilbert_position(*((cell + 0.5) / side * 2 - 1)) for cell in cells])
    assert side <= 2**HILBERT_ORDER
    assert sorted((positions * side**2).astype(int)) == list(range(side**2))
    assert (np.abs(np.diff(cells[positions.argsort()], axis=0)).sum(axis=1) == 1).all()
    assert compute_hilbert_position(-7, 7) == compute_hilbert_position(-1, 1)


def test_features_are_selected_by_set_name_or_by_list():
    assert all(select_features(build_config(features=name)) == features for name, features in FEATURE_SETS.items())
    assert select_features(build_config(features=["step", "progress"])) == ("step", "progress")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"features": "protocl"}, "nearest is 'protocol'"),
        ({"features": ["progres"]}, "nearest is 'progress'"),
        ({"features": ["coin"]}, "unknown feature"),
        ({"features": []}, "features has 0"),
        ({"features": ["step"] * 9}, "features has 9"),
        ({"features": "B", "version": "C"}, "features has 8"),
    ],
)
def test_invalid_features_are_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        build_trajectory_spec(build_config(**settings))
