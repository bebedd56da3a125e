"""The features that a policy observes at a decision.

A feature depends on the points up to the next one. Only `detour`, and `stay_cost` on routes, use one point more, and
`cut_advantage` uses the `Problem.lookahead` points after the current one.

Features that accumulate along a trajectory restart in each window of `Problem.window_points`, so that on a long log
they stay in the range of their training. A new feature is one function here, and one row in docs/models.md.
"""

import math
from collections.abc import Callable

from qrl_fed.common.errors import make_unknown_name_error
from qrl_fed.config.groups import ModelSettings
from qrl_fed.data.trajectories import MAX_POINTS
from qrl_fed.jit import inlined, make_switch
from qrl_fed.tasks.trajectory.env.episode import Episode
from qrl_fed.tasks.trajectory.env.geometry import (
    compute_distance,
    compute_heading_variance,
    compute_hilbert_position,
    compute_turn_angle,
    compute_variance,
)
from qrl_fed.tasks.trajectory.env.lookahead import compute_cut_saving
from qrl_fed.tasks.trajectory.objectives.cost_table import (
    T,
    X,
    Y,
    compute_overall_distance,
    estimate_future_cost,
    find_nearest_column,
    get_distances,
    get_extent_until,
    get_segment_ied,
)
from qrl_fed.tasks.trajectory.objectives.problem import MAX_SEGMENTS, Problem

LOCAL_POINTS = 5  # the number of points in `local_variance` and `angle_spread`
SEGMENT_LENGTH_SCALE = 40  # the number of points at which `segment_length` is 1
RECENT_CUTS_SCALE = 10  # the decayed number of cuts at which `boundary_density` is 1
SPIKE_SCALE_STEPS = 10  # in units of `Problem.step_km`: the distance at which `jump` and `detour` are 1

_VERSION_A_FEATURES = ("centroid_distance", "local_variance", "segment_length", "progress", "segment_count")
_FORECAST_FEATURES = ("stay_cost", "extend_cost", "segment_length", "jump", "local_variance")
_LOOKAHEAD_FEATURES = ("cut_advantage", "stay_cost", "segment_length", "jump", "local_variance")
_SHAPE_FEATURES = ("angle_spread", "curvature_gradient", "boundary_density")
FEATURE_SETS = {
    "A": _VERSION_A_FEATURES,
    "B": (*_VERSION_A_FEATURES, *_SHAPE_FEATURES),
    "C": ("centroid_distance", "local_variance", "jump", "segment_length", "segment_count"),
    "D": ("extend_cost", "od_if_extended", "expert_od", "length_behind", "length_ahead"),
    "hilbert": ("extend_cost", "od_if_extended", "expert_od", "hilbert_first", "hilbert_here"),
    "self-play": ("extend_cost", "od_if_extended", "own_od", "length_behind", "length_ahead"),
    "vldb": ("od_if_cut", "od_if_extended", "expert_od", "length_behind", "length_ahead"),
    "protocol": ("segment_ied", "od_if_cut", "least_distance", "segment_length", "step"),
    "forecast": _FORECAST_FEATURES,
    "forecast-B": (*_FORECAST_FEATURES, *_SHAPE_FEATURES),
    "forecast-C": ("stay_cost", "extend_cost", "detour"),
    "lookahead": _LOOKAHEAD_FEATURES,
    "lookahead-B": (*_LOOKAHEAD_FEATURES, *_SHAPE_FEATURES),
    "lookahead-C": ("cut_advantage", "stay_cost", "detour"),
}
NON_CAUSAL_FEATURES = {"progress", "length_behind", "length_ahead"}  # they depend on the trajectory's length
LOOKAHEAD_FEATURE = "cut_advantage"  # the only one that depends on `Problem.lookahead`
SPIKE_FEATURES = ("jump", "detour")  # they detect spikes

Feature = Callable[[Problem, Episode], float]
FEATURES: dict[str, Feature] = {}


def _feature(name: str) -> Callable[[Feature], Feature]:
    """Return a decorator that registers a feature. Settings and stored policies refer to it by `name`."""

    def register_feature(function: Feature) -> Feature:
        FEATURES[name] = inlined(function)
        return FEATURES[name]

    return register_feature


@inlined
def _compute_window_od(problem: Problem, episode: Episode, ied: float, segment_count: int) -> float:
    """Return the OD from the window's first point to the next point, divided by the OD of never cutting.

    `ied` and `segment_count` are measured from the trajectory's first point.
    """
    cursor = episode.cursor
    centres = problem.centres
    extent = get_extent_until(centres, episode.points, episode.table, cursor["point"] + 1)
    if cursor["window_first"]:
        extent -= get_extent_until(centres, episode.points, episode.table, cursor["window_first"])
    od = compute_overall_distance(centres, ied - cursor["window_ied"], segment_count - cursor["window_cuts"], extent)
    return od / problem.uncut_od


@inlined
def _get_window_index(episode: Episode) -> int:
    """Return the index of the current point within its window."""
    return episode.cursor["point"] - episode.cursor["window_first"]


@inlined
def _get_window_length(problem: Problem, episode: Episode) -> int:
    """Return the number of points in the current window. A trajectory's last window may be shorter."""
    return min(len(episode.points) - episode.cursor["window_first"], problem.window_points)


@_feature("centroid_distance")
def _compute_centroid_distance(problem: Problem, episode: Episode) -> float:
    """Return how much farther the next point is from the open segment's centre than from the nearest centre."""
    j = episode.cursor["point"]
    column = find_nearest_column(episode.table, episode.cursor["first"], j)
    distance, min_distance = get_distances(problem.centres, episode.table, j + 1, column)
    return (distance - min_distance) / problem.km


@_feature("local_variance")
def _compute_local_variance(problem: Problem, episode: Episode) -> float:
    """Return the standard deviation of the last `LOCAL_POINTS` positions, despite the feature's name."""
    j = episode.cursor["point"]
    return math.sqrt(compute_variance(episode.points, max(j + 2 - LOCAL_POINTS, 0), j + 1)) / problem.km


@_feature("segment_length")
def _compute_segment_length(problem: Problem, episode: Episode) -> float:
    return min(episode.cursor["point"] - episode.cursor["first"] + 1, problem.window_points) / SEGMENT_LENGTH_SCALE


@_feature("progress")
def _compute_progress(problem: Problem, episode: Episode) -> float:
    return _get_window_index(episode) / (_get_window_length(problem, episode) - 1)


@_feature("segment_count")
def _compute_segment_count(problem: Problem, episode: Episode) -> float:
    return min(episode.cursor["segment_count"] - episode.cursor["window_cuts"], MAX_SEGMENTS) / MAX_SEGMENTS


@_feature("angle_spread")
def _compute_angle_spread(problem: Problem, episode: Episode) -> float:
    j = episode.cursor["point"]
    return compute_heading_variance(episode.points, max(j + 2 - LOCAL_POINTS, 0), j + 1)


@_feature("curvature_gradient")
def _compute_curvature_gradient(problem: Problem, episode: Episode) -> float:
    j = episode.cursor["point"]
    return (compute_turn_angle(episode.points, j) - compute_turn_angle(episode.points, j - 1)) / math.pi


@_feature("boundary_density")
def _compute_boundary_density(problem: Problem, episode: Episode) -> float:
    return episode.cursor["recent_cuts"] / RECENT_CUTS_SCALE


@_feature("jump")
def _compute_jump(problem: Problem, episode: Episode) -> float:
    """Return the scaled distance to the next point, per step since the last point that was not dropped."""
    j = episode.cursor["point"]
    points = episode.points
    km = math.hypot(points[j + 1, X] - points[j, X], points[j + 1, Y] - points[j, Y])
    return km / (SPIKE_SCALE_STEPS * problem.step_km * (1 + episode.cursor["consecutive_drops"]))


@_feature("extend_cost")
def _compute_extend_cost(problem: Problem, episode: Episode) -> float:
    """Return the regret of extending the open segment by the next step, in units of a cut's price."""
    cursor = episode.cursor
    return (cursor["extended_ied"] - cursor["open_ied"] - cursor["min_step_cost"]) / problem.price


@_feature("stay_cost")
def _compute_stay_cost(problem: Problem, episode: Episode) -> float:
    """Return the forecast extra cost of not cutting at the current point, in units of a cut's price."""
    cursor = episode.cursor
    cost_difference = estimate_future_cost(
        problem.centres, episode.points, episode.table, cursor["first"], cursor["point"], problem.hours
    )
    return (cost_difference - cursor["open_ied"]) / problem.price


@_feature("od_if_cut")
def _compute_od_if_cut(problem: Problem, episode: Episode) -> float:
    cursor = episode.cursor
    j = cursor["point"]
    ied = cursor["closed_ied"] + cursor["open_ied"] + get_segment_ied(episode.table, j, j + 1)
    return _compute_window_od(problem, episode, ied, cursor["segment_count"] + 1)


@_feature("od_if_extended")
def _compute_od_if_extended(problem: Problem, episode: Episode) -> float:
    cursor = episode.cursor
    return _compute_window_od(problem, episode, cursor["closed_ied"] + cursor["extended_ied"], cursor["segment_count"])


@_feature("od_saved")
def _compute_od_saved(problem: Problem, episode: Episode) -> float:
    return _compute_od_if_extended(problem, episode) - _compute_od_if_cut(problem, episode)


@_feature("expert_od")
def _get_expert_od(problem: Problem, episode: Episode) -> float:
    return problem.expert_od


@_feature("own_od")
def _get_own_od(problem: Problem, episode: Episode) -> float:
    return problem.own_od


@_feature("length_behind")
def _compute_length_behind(problem: Problem, episode: Episode) -> float:
    cursor = episode.cursor
    point_count = cursor["point"] - max(cursor["first"], cursor["window_first"]) + 1
    return point_count / _get_window_length(problem, episode)


@_feature("length_ahead")
def _compute_length_ahead(problem: Problem, episode: Episode) -> float:
    window_length = _get_window_length(problem, episode)
    return (window_length - 1 - _get_window_index(episode)) / window_length


@_feature("segment_ied")
def _compute_segment_ied(problem: Problem, episode: Episode) -> float:
    """Return the IED of the extended segment, divided by the mean IED of an uncut trajectory."""
    return episode.cursor["extended_ied"] / (problem.km / 2 * problem.hours)


@_feature("least_distance")
def _compute_min_distance(problem: Problem, episode: Episode) -> float:
    _, min_distance = get_distances(problem.centres, episode.table, episode.cursor["point"] + 1, 0)
    return min_distance / problem.km


@_feature("step")
def _compute_step_index(problem: Problem, episode: Episode) -> float:
    return _get_window_index(episode) / MAX_POINTS


@_feature("hilbert_first")
def _compute_first_hilbert_position(problem: Problem, episode: Episode) -> float:
    point = episode.points[episode.cursor["first"]]
    return compute_hilbert_position(point[X] / problem.extent_km, point[Y] / problem.extent_km)


@_feature("hilbert_here")
def _compute_next_hilbert_position(problem: Problem, episode: Episode) -> float:
    point = episode.points[episode.cursor["point"] + 1]
    return compute_hilbert_position(point[X] / problem.extent_km, point[Y] / problem.extent_km)


@_feature("detour")
def _compute_detour(problem: Problem, episode: Episode) -> float:
    """Return the scaled distance that the next point adds to the path.

    It needs the point after the next one, which is always known by the time that a cut takes effect.
    """
    j = episode.cursor["point"]
    points = episode.points
    path_km = compute_distance(points, j, j + 1) + compute_distance(points, j + 1, j + 2)
    return (path_km - compute_distance(points, j, j + 2)) / (SPIKE_SCALE_STEPS * problem.step_km)


@_feature("cut_advantage")
def _compute_cut_advantage(problem: Problem, episode: Episode) -> float:
    """Return what a cut at the current point saves within the lookahead, before its own price and in that unit.

    Like `stay_cost`, it is 0 where a cut changes nothing and 1 where it breaks even. It is never negative: a circuit
    is periodic in its input, and would take a rare, very negative value for a reason to cut.
    """
    return max(compute_cut_saving(problem, episode) / problem.price, 0.0)


@_feature("coin")
def _compute_random_value(problem: Problem, episode: Episode) -> float:
    """Hash the current point to a uniform value from 0 to 1. Only the random baseline uses it."""
    j = episode.cursor["point"]
    points = episode.points
    return math.sin(points[j, T] * 12.9898 + points[j, X] * 78.233 + j) * 43758.5453 % 1


POLICY_FEATURES = [name for name in FEATURES if name != "coin"]
compute_feature = make_switch(list(FEATURES.values()))  # compute_feature(feature_id, problem, episode)


def get_feature_id(name: str) -> int:
    if name not in FEATURES:
        raise make_unknown_name_error("feature", name, POLICY_FEATURES)
    return list(FEATURES).index(name)


def select_features(settings: ModelSettings) -> tuple[str, ...]:
    """Resolve `settings.features` to feature names in qubit order, and check the names in `settings.scales`."""
    names = settings.features
    if isinstance(names, str):
        if names not in FEATURE_SETS:
            raise make_unknown_name_error("feature set", names, FEATURE_SETS)
        names = FEATURE_SETS[names]
    for name in (*names, *(settings.scales or ())):
        if name not in POLICY_FEATURES:
            raise make_unknown_name_error("feature", name, POLICY_FEATURES)
    return names
