"""Small problems for tests, and slow reference implementations that use no cost table."""

from functools import cache
from itertools import pairwise

import numpy as np

from qrl_fed.config import build_config
from qrl_fed.config.registries import OBJECTIVES
from qrl_fed.data.trajectories import Trajectories
from qrl_fed.tasks.trajectory.env.episode import (
    CURSOR_DTYPE,
    Action,
    Episode,
    advance_episode,
    allocate_lookahead_costs,
    begin_episode,
    is_done,
)
from qrl_fed.tasks.trajectory.env.features import FEATURES
from qrl_fed.tasks.trajectory.objectives.centres import Centres
from qrl_fed.tasks.trajectory.objectives.problem import Problem
from qrl_fed.tasks.trajectory.preparation import prepare_data

IED_OBJECTIVES = ["tracking", "paper"]


@cache
def get_evaluator(objective="tracking"):
    """Return an evaluator with 4 synthetic reference taxis and 4 validation taxis."""
    return prepare_data(build_config(objective=objective, taxis=40, centres=6)).evaluator


def join_paths(*paths):
    """Concatenate paths of shape (point_count, 3) into `Trajectories`."""
    return Trajectories(np.concatenate(paths), np.cumsum([0, *map(len, paths)]))


def split_paths(trajectories):
    """Split `Trajectories` into paths of shape (point_count, 3)."""
    return np.split(trajectories.points, trajectories.offsets[1:-1])


def get_longest_path(trajectories):
    return max(split_paths(trajectories), key=len)


def subsample_path(path, point_count):
    return path[np.linspace(0, len(path) - 1, point_count).astype(int)]


def make_x_axis_path(xs):
    """Return a path through the positions `xs` on the x axis, with one point per hour."""
    return np.column_stack([xs, np.zeros(len(xs)), np.arange(len(xs))]).astype(float)


def make_two_centre_problem(price=20.0, union=False, hours=500.0):
    """Return a problem with two stationary centres on the x axis, at 0 and 10 km."""
    xy = np.tile([[0.0, 10.0], [0.0, 0.0]], (2, 1, 1))
    centres = Centres(np.array([0.0, hours]), xy, np.array([[0, 1], [0, 1]]), union)
    return Problem(centres, price, uncut_od=2.0, km=4.0, hours=10.0, step_km=1.0, extent_km=10.0, expert_od=0.5)


def integrate_distance(path, other, union):
    """Return the IED of two paths, by trapezoids on their merged times. A path is stationary outside its span."""
    if union and min(path[-1, 2], other[-1, 2]) <= max(path[0, 2], other[0, 2]):
        return np.inf
    times = np.union1d(path[:, 2], other[:, 2])
    if not union:
        times = times[(path[0, 2] <= times) & (times <= path[-1, 2])]
    offsets = [
        np.interp(times, path[:, 2], path[:, axis]) - np.interp(times, other[:, 2], other[:, axis]) for axis in (0, 1)
    ]
    return np.trapezoid(np.hypot(*offsets), times)


def compute_centre_ieds(centres, segment):
    """Return the IED from `segment` to each centre."""
    ieds = []
    for centre, (first, last) in enumerate(centres.spans):
        centre_path = np.column_stack([centres.xy[:, :, centre], centres.knots])[first : last + 1]
        ieds.append(integrate_distance(segment, centre_path, centres.union))
    return np.array(ieds)


def compute_segment_ieds(centres, path, cut_indices):
    """Return the IED from each segment of `path` to its nearest centre."""
    bounds = [0, *cut_indices, len(path) - 1]
    return [compute_centre_ieds(centres, path[first : last + 1]).min() for first, last in pairwise(bounds)]


def iter_segmentations(first, last):
    """Yield every list of segment bounds from `first` to `last` whose segments have at least three points."""
    yield [first, last]
    for cut in range(first + 2, last - 1):
        for later_bounds in iter_segmentations(cut, last):
            yield [first, *later_bounds]


def assert_valid_cuts(trajectories, cuts, capped=False):
    for trajectory_cuts in np.split(cuts, trajectories.offsets[1:-1]):
        step_counts = np.diff([0, *np.flatnonzero(trajectory_cuts), len(trajectory_cuts) - 1])
        assert step_counts.min() >= 2
        assert len(step_counts) <= 50 or not capped


def start_episode(problem, path):
    """Return an episode at its first decision. Its functions run as uncompiled Python."""
    table = np.full_like(problem.centres.allocate_tables(len(path)), np.nan)
    episode = Episode(
        path.copy(),
        table,
        allocate_lookahead_costs(problem),
        np.empty(len(path), np.int8),
        np.empty(1, CURSOR_DTYPE)[0],
    )
    begin_episode(problem, episode, 0)
    return episode


def run_episode(problem, path, actions, until=None):
    """Apply `actions`, given as {point: action}, and EXTEND elsewhere. Stop at the point `until`, or at the end."""
    episode = start_episode(problem, path)
    while not is_done(episode) and episode.cursor["point"] != until:
        advance_episode(problem, episode, actions.get(episode.cursor["point"], Action.EXTEND))
    return episode


def compute_state(model, problem, episode, shadow=0.0):
    """Return all normalised features of `model`, including those that reach no output."""
    values = [shadow if name == "shadow" else FEATURES[name](problem, episode) for name in model.spec.features]
    return model.spec.normalise_features(np.array(values))


def get_objective(problem):
    return OBJECTIVES["paper" if problem.centres.union else "tracking"]


def find_optimal_cuts(centres, trajectories, price):
    problem = make_two_centre_problem(price)._replace(centres=centres)
    return get_objective(problem).find_optimal_cuts(problem, trajectories)


def compute_cost(problem, totals, uncut):
    return get_objective(problem).compute_cost(problem, totals.ied, totals.segment_count, uncut)
