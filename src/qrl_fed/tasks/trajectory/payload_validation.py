"""Validate the trajectory task's data from a policy file or a server, before any of it reaches compiled code.

Every field of `TrajectoryPayload`, `CoordinateFrame` and `Problem` is checked against its annotation, so a new scalar
field needs a line here only if it has a range.
"""

from functools import cache
from typing import Any
from zoneinfo import available_timezones

import numpy as np

from qrl_fed.common.errors import InputError, make_unknown_name_error
from qrl_fed.common.validation import (
    MIN_MAGNITUDE,
    check_array,
    check_choice,
    check_fields,
    check_integer,
    check_mapping,
    check_number,
)
from qrl_fed.config.groups import MAX_LOOKAHEAD, MIN_LOOKAHEAD
from qrl_fed.config.reading import AS_WRITTEN, LARGEST_LIMIT, LIMIT_KEYS
from qrl_fed.config.registries import OBJECTIVES
from qrl_fed.data.trajectories import CoordinateFrame
from qrl_fed.tasks.trajectory.objectives.centre_validation import MAX_DISTANCE_KM, MAX_EPOCH_SECONDS, MAX_HOURS
from qrl_fed.tasks.trajectory.objectives.objective import Objective
from qrl_fed.tasks.trajectory.objectives.problem import Problem

MAX_CENTRES = 512  # the limit of the `centres` setting
MAX_SPIKE_RATE = 0.3  # the limit of the `spikes` setting
REWARD_NAMES = ("cost", "delta_od", "shaped", "regret")


def decode_payload_fields(stored: object, payload_type: type, objective_name: str | None) -> dict[str, Any]:
    """Validate an unpacked task payload, and decode its frame and problem.

    Args:
        stored: The unpacked payload, in which the problem has the key "task".
        payload_type: The NamedTuple whose annotations the fields must match.
        objective_name: The expected objective, or None to use the one that the payload names.

    Returns:
        Keyword arguments for `payload_type`.

    Raises:
        InputError: If a field is missing, unknown or out of range, or the payload names another objective.
    """
    fields = check_mapping("task_payload", stored, ("frame", "task"))
    if "problem" in fields:
        raise InputError("task_payload has the unknown field 'problem'")
    fields["problem"] = fields.pop("task")
    fields = check_fields("task_payload", fields, payload_type, unchecked=("frame", "problem"))
    check_choice("task_payload.reward", fields.get("reward", REWARD_NAMES[0]), REWARD_NAMES)
    check_number("task_payload.spikes", fields.get("spikes", 0), 0, MAX_SPIKE_RATE)
    for key in fields.keys() & LIMIT_KEYS:
        check_number(f"task_payload.{key}", fields[key], 0, LARGEST_LIMIT)
    timezone = fields.get("timezone")
    if timezone is not None and timezone not in _list_timezones():
        raise make_unknown_name_error("timezone", timezone, _list_timezones())
    name = check_choice("objective", fields.get("objective", objective_name), OBJECTIVES)
    if objective_name not in (None, name):
        raise InputError(f"objective = {objective_name!r} does not match task_payload.objective = {name!r}")
    frame = _decode_frame(fields["frame"])
    problem = decode_problem(fields["problem"], frame, OBJECTIVES[name])
    return fields | {"frame": frame, "problem": problem, "objective": name}


@cache
def _list_timezones() -> set[str]:
    return available_timezones() | {AS_WRITTEN}


def _decode_frame(stored: object) -> CoordinateFrame:
    frame = CoordinateFrame(**check_fields("frame", stored, CoordinateFrame))
    check_number("frame.lon", frame.lon, -180, 180)
    check_number("frame.lat", frame.lat, -90, 90)
    check_number("frame.radius_km", frame.radius_km, MIN_MAGNITUDE)
    check_number("frame.epoch", frame.epoch, -MAX_EPOCH_SECONDS, MAX_EPOCH_SECONDS)
    check_number("frame.hours", frame.hours, MIN_MAGNITUDE, MAX_HOURS)
    check_number("frame.interval_seconds", frame.interval_seconds, 0, MAX_EPOCH_SECONDS)
    return frame


def decode_problem(stored: object, frame: CoordinateFrame, objective: Objective) -> Problem:
    """Rebuild a problem from the output of `Problem.to_dict`, or raise InputError."""
    fields = check_fields("task", stored, Problem, unchecked=("centres",))
    for divisor in ("price", "uncut_od", "km", "hours", "step_km", "extent_km"):
        check_number(f"task.{divisor}", fields[divisor], MIN_MAGNITUDE)
    for ratio in ("expert_od", "own_od"):
        check_number(f"task.{ratio}", fields.get(ratio, 1), 0)
    check_integer("task.window_points", fields.get("window_points", 1), 1)
    check_integer("task.lookahead", fields.get("lookahead", MIN_LOOKAHEAD), MIN_LOOKAHEAD, MAX_LOOKAHEAD)
    centre_fields = check_mapping("centres", fields.pop("centres"), ("xy",))
    stored_xy = centre_fields.pop("xy")
    xy = check_array("centres.xy", stored_xy, np.floating, (None, 2, None), -MAX_DISTANCE_KM, MAX_DISTANCE_KM)
    check_integer("the vertex count of centres.xy", len(xy), 2)
    check_integer("the centre count of centres.xy", xy.shape[2], 1, MAX_CENTRES)
    return Problem(objective.decode_centres(xy.astype(float), centre_fields, frame), **fields)


def decode_own_od(context: list[float]) -> float:
    """Return `Problem.own_od`, which is the only element of a training request's `context`, or raise InputError."""
    if len(context) != 1:
        raise InputError(f"the taxi task's context must hold one number, not {len(context)}")
    return check_number("the taxi task's context", context[0], 0)
