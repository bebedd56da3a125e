"""The `paper` objective, which reproduces the metric of RLSTC."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from qrl_fed.config.fields import Constraint
from qrl_fed.config.groups import ObjectiveSettings
from qrl_fed.data.trajectories import Trajectories
from qrl_fed.tasks.trajectory.objectives.additive import COST_SCALE_DESCRIPTION
from qrl_fed.tasks.trajectory.objectives.centre_fitting import fit_paper_centres
from qrl_fed.tasks.trajectory.objectives.centres import Centres
from qrl_fed.tasks.trajectory.objectives.cost_table import T
from qrl_fed.tasks.trajectory.objectives.metrics import Segments, SegmentTotals, compute_totals, make_empty_cuts
from qrl_fed.tasks.trajectory.objectives.optimum import find_min_cost_cuts
from qrl_fed.tasks.trajectory.objectives.problem import Problem
from qrl_fed.tasks.trajectory.objectives.tracking import TrackingObjective


class RlstcObjective(TrackingObjective):
    """The cost is the mean over segments of the IED over the union of the segment's and the centre's time spans."""

    defaults: ClassVar[dict[str, object]] = {"centres": 10, "reward": "delta_od", "long_logs": "capped"}
    cost_description = (
        f"The distance from a segment to its cluster's centre, summed over time, in the mean. {COST_SCALE_DESCRIPTION}"
    )
    caveat = "The paper's metric rewards short segments whatever they hold: compare with 'always cut'."
    whole_logs = True
    additive = False

    def iter_constraints(self, settings: ObjectiveSettings) -> Iterator[Constraint]:
        requirement = "objective = 'tracking' or 'routes'"
        yield Constraint("reward", settings.reward not in ("regret", "cost"), requirement, always=True)
        yield Constraint("fit_centres", False, requirement)
        yield from super().iter_constraints(settings)

    def fit_centres(
        self, reference: Trajectories, taxi_indices: np.ndarray, clock_hours: float, settings: ObjectiveSettings
    ) -> Centres:
        return fit_paper_centres(reference, clock_hours, settings)

    def get_centre_lines(self, centres: Centres) -> list[np.ndarray]:
        """Return the vertices within each centre's time span."""
        lines = centres.xy.transpose(2, 0, 1)
        return [line[first : last + 1] for line, (first, last) in zip(lines, centres.spans, strict=True)]

    def compute_cost[Total: (float, np.ndarray)](
        self, problem: Problem, ied: Total, segment_count: Total, uncut: SegmentTotals
    ) -> Total:
        return (ied / segment_count) / (uncut.ied / uncut.segment_count)

    def find_optimal_cuts(self, problem: Problem, trajectories: Trajectories) -> np.ndarray:
        """Run Dinkelbach's algorithm: the minimum ratio is the λ at which min(numerator − λ × denominator) = 0."""
        cuts = make_empty_cuts(trajectories)
        best_cuts = cuts
        best_ratio = np.inf
        while True:
            totals = compute_totals(problem.centres, trajectories, cuts)
            ratio = totals.ied / totals.segment_count
            if not ratio < best_ratio:
                return best_cuts
            best_cuts = cuts
            best_ratio = ratio
            cuts = find_min_cost_cuts(problem.centres, trajectories, -ratio, problem.capped)

    def compute_mean_distances(self, centres: Centres, trajectories: Trajectories, segments: Segments) -> np.ndarray:
        centre_spans = centres.knots[centres.spans[segments.centre]]
        times = trajectories.points[:, T]
        union_start = np.minimum(times[segments.first], centre_spans[:, 0])
        union_end = np.maximum(times[segments.last], centre_spans[:, 1])
        return segments.ied / (union_end - union_start)
