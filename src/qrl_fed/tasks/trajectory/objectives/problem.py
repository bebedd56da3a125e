"""The clustering problem that the server fits on its reference split, and the constraints on every segmentation."""

from typing import NamedTuple

from qrl_fed.config.groups import MIN_LOOKAHEAD
from qrl_fed.data.trajectories import MAX_POINTS
from qrl_fed.jit import inlined, struct
from qrl_fed.tasks.trajectory.objectives.cost_table import AnyCentres

MIN_SEGMENT_POINTS = 3  # including both end points; adjacent segments share the cut point
MIN_SEGMENT_STEPS = MIN_SEGMENT_POINTS - 1
MAX_SEGMENTS = 50  # per trajectory in a `capped` problem, as in RLSTC


@struct
class Problem(NamedTuple):
    """The centres, the price of a cut and the units of the features. The field names are keys in stored files."""

    centres: AnyCentres
    price: float  # the cost of one cut, in km·h, or in km for routes
    uncut_od: float  # the overall distance (OD) of never cutting
    km: float  # the unit of distance: twice the mean distance from an uncut trajectory to its centre
    hours: float  # the mean extent of a trajectory: its duration, or its length in km for routes
    step_km: float  # the root mean square distance between consecutive points
    extent_km: float  # half the side of a square that contains the centres
    expert_od: float  # the OD of TRACLUS, divided by `uncut_od`
    own_od: float = 1.0  # the OD of the latest global policy, divided by `uncut_od`; a feature for self-play
    # The next two defaults apply to payloads stored before format 3.
    capped: bool = True  # whether `MAX_SEGMENTS` applies, and the DROP limit is a fraction of the whole trajectory
    window_points: int = MAX_POINTS  # features that accumulate along a trajectory restart after this many points
    lookahead: int = MIN_LOOKAHEAD  # the points after the current one that `cut_advantage` reads; stored from format 4

    def to_dict(self) -> dict[str, object]:
        """Return the stored form, which `payload_validation.decode_problem` reads."""
        stored_centres = self.centres.to_dict() | {"xy": self.centres.xy.astype("<f4")}
        return self._asdict() | {"centres": stored_centres}


@inlined
def can_cut(first: int, point: int, point_count: int, segment_count: int, capped: bool) -> bool:
    """Return whether the open segment, which starts at `first` and is included in `segment_count`, may end here."""
    if capped and segment_count >= MAX_SEGMENTS:
        return False
    return min(point - first, point_count - 1 - point) >= MIN_SEGMENT_STEPS
