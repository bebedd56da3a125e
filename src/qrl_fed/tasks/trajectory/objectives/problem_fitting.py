"""Fit a `Problem` on the reference split, under the objective that the settings name."""

import numpy as np

from qrl_fed.common.errors import InputError
from qrl_fed.config.groups import MIN_LOOKAHEAD, ObjectiveSettings
from qrl_fed.config.registries import OBJECTIVES
from qrl_fed.data.frame import project_logs
from qrl_fed.data.logs import Logs
from qrl_fed.data.trajectories import CoordinateFrame, Trajectories
from qrl_fed.tasks.trajectory.objectives.cost_table import AnyCentres, T, compute_overall_distance
from qrl_fed.tasks.trajectory.objectives.long_logs import fit_window
from qrl_fed.tasks.trajectory.objectives.metrics import compute_totals, make_empty_cuts
from qrl_fed.tasks.trajectory.objectives.problem import Problem
from qrl_fed.tasks.trajectory.objectives.traclus import compute_traclus_cuts

# Features are divided by these three quantities, so each needs a lower bound.
MIN_MEAN_DISTANCE_KM = 1e-9
MIN_STEP_KM = 1e-3
MIN_EXTENT_KM = 1.0


def fit_quantised_centres(reference: Logs, frame: CoordinateFrame, settings: ObjectiveSettings) -> AnyCentres:
    """Fit the centres of `settings.objective` on `reference`, after quantising it to `settings.grid_km`."""
    objective = OBJECTIVES[settings.objective]
    quantised, _, taxi_indices = project_logs(objective.quantise_logs(reference, settings.grid_km), frame)
    if settings.grid_km and not np.ptp(quantised.points[:, :T], axis=0).any():
        raise InputError(
            f"the reference taxis never leave one cell of grid_km = {settings.grid_km:g}: "
            "use more taxis, or a smaller grid_km"
        )
    return objective.fit_centres(quantised, taxi_indices, frame.hours, settings)


def build_problem(centres: AnyCentres, reference: Trajectories, settings: ObjectiveSettings) -> Problem:
    """Combine `centres` with the price of a cut and the features' units, which are measured on `reference`."""
    centres = centres.replace_vertices(centres.xy)  # rounds them to float32, as clients receive them
    capped = settings.long_logs == "capped"
    uncut = compute_totals(centres, reference, make_empty_cuts(reference))
    expert = compute_totals(centres, reference, compute_traclus_cuts(reference, capped))
    if uncut.ied < MIN_MEAN_DISTANCE_KM * uncut.extent:
        raise InputError("the reference taxis never leave their centres, so no cut can help: use more taxis")
    uncut_od = compute_overall_distance(centres, uncut.ied, uncut.segment_count, uncut.extent)
    expert_od = compute_overall_distance(centres, expert.ied, expert.segment_count, expert.extent)
    # The difference between one trajectory's last point and the next one's first point is not a step.
    steps = np.delete(np.diff(reference.points[:, :T], axis=0), reference.offsets[1:-1] - 1, axis=0)
    return Problem(
        centres,
        price=float(OBJECTIVES[settings.objective].compute_cut_price(centres, uncut, settings)),
        uncut_od=float(uncut_od),
        km=float(2 * uncut.ied / uncut.extent),
        hours=float(uncut.extent / uncut.trajectory_count),
        step_km=max(float(np.sqrt(2 * np.square(steps).mean())), MIN_STEP_KM),
        extent_km=max(float(np.abs(centres.xy).max()), MIN_EXTENT_KM),
        expert_od=float(expert_od / uncut_od),
        capped=capped,
        window_points=fit_window(reference, settings),
        lookahead=settings.lookahead or MIN_LOOKAHEAD,
    )
