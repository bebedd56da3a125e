"""`segment` and streams on shifts, and on whole days at 1 Hz."""

import time
from copy import copy
from datetime import datetime, timedelta
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from report.stored import RUN, make_random_policy, run_command

import qrl_fed
from qrl_fed.data import sampling
from qrl_fed.data.frame import make_projection, to_trajectories
from qrl_fed.tasks.trajectory.client import decode_trajectory_payload
from qrl_fed.tasks.trajectory.env.environment import run_greedy_policy
from qrl_fed.tasks.trajectory.env.episode import Action
from qrl_fed.tasks.trajectory.inference import stream as stream_module
from qrl_fed.tasks.trajectory.inference.policy import TrajectoryPolicy

MIDNIGHT = datetime(2024, 3, 5)
STREAMABLE = ("cut_advantage", "step", "od_if_extended", "segment_count", "stay_cost")


def make_table(frame, xy, seconds, **columns):
    lon, lat = make_projection(frame.lon, frame.lat)(*xy.T, inverse=True)
    times = pd.Timestamp(MIDNIGHT) + pd.to_timedelta(seconds, unit="s")
    return pd.DataFrame({"id": "t", "time": times, "lat": lat, "lon": lon, **columns})


def make_loop_table(frame, seconds):
    """Return logs of smooth loops of about 10 km round the origin, at about 20 km/h."""
    xy = np.column_stack([9 * np.sin(seconds / 1900), 7 * np.sin(seconds / 1300)])
    return make_table(frame, xy, seconds)


def push_table(stream, table):
    pushed = [stream.push(row.time, lat=row.lat, lon=row.lon) for row in table.itertuples()]
    return [segment for segments in pushed for segment in segments] + stream.end()


def assert_stream_equals_segment(policy, table):
    expected = list(policy.segment(table))
    pd.testing.assert_frame_equal(pd.DataFrame(push_table(policy.stream("t"), table)), pd.DataFrame(expected))
    return expected


def compute_mean_distance(segments):
    segments = list(segments)
    seconds = [(segment.end_time - segment.start_time).total_seconds() for segment in segments]
    return np.average([segment.distance_km for segment in segments], weights=seconds)


@pytest.fixture(scope="module", params=["whole", "capped"])
def policies(request, tmp_path_factory):
    """Return a trained policy for each objective. Those trained `capped` represent policies stored before format 3."""
    trained = {}
    for objective in ("tracking", "routes"):
        output_directory = tmp_path_factory.mktemp(objective)
        settings = {"taxis": 60, "centres": 8, "clients": 4, "rounds": 6, "long_logs": request.param}
        qrl_fed.simulate(out=output_directory, objective=objective, progress=False, **settings)
        trained[objective] = qrl_fed.load_policy(output_directory)
    return trained


def sample_route_positions(policy, lap_count):
    """Return positions along the first two routes in turn, and their times in seconds at 20 km/h."""
    lap = np.concatenate(policy.problem.centres.xy.transpose(2, 0, 1)[:2, ::6])
    xy = np.tile(lap, (lap_count, 1))
    step_seconds = np.clip(180 * np.hypot(*np.diff(xy, axis=0).T), 180, 3000)
    return xy, np.append(0, step_seconds).cumsum().round()


def test_long_log_matches_routes_as_well_as_separate_trips(policies):
    policy = policies["routes"]
    xy, seconds = sample_route_positions(policy, 80)
    whole = policy.segment(make_table(policy.frame, xy, seconds, trip_id=0))
    trips = policy.segment(make_table(policy.frame, xy, seconds, trip_id=np.arange(len(xy)) // 160))
    assert max(whole.segment) > 100
    assert whole.clusters.off_route_km <= trips.clusters.off_route_km + 0.05 * sum(row.km for row in trips.clusters)
    assert compute_mean_distance(row for row in whole if row.cluster >= 0) == pytest.approx(
        compute_mean_distance(row for row in trips if row.cluster >= 0), rel=0.2
    )


def test_dense_and_sparse_samples_of_a_day_give_similar_segments(policies):
    policy = policies["tracking"]
    dense, sparse = (policy.segment(make_loop_table(policy.frame, np.arange(0, 86_400, step))) for step in (1, 180))
    assert len(dense) == pytest.approx(len(sparse), rel=0.15)
    assert compute_mean_distance(dense) == pytest.approx(compute_mean_distance(sparse), rel=0.03)
    assert sum(segment.points - 1 for segment in dense) == 86_399


@pytest.mark.parametrize("objective", ["tracking", "routes"])
def test_stream_equals_segment_on_a_dense_irregular_day(policies, objective):
    xy, seconds = sample_route_positions(policies["routes"], 12)
    dense_seconds = np.random.default_rng(0).choice([1, 5, 120], 2000).cumsum()
    dense_xy = np.column_stack([np.interp(dense_seconds, seconds, axis) for axis in xy.T])
    table = make_table(policies["routes"].frame, dense_xy, dense_seconds)
    assert len(assert_stream_equals_segment(policies[objective], table)) > 10


@pytest.mark.parametrize("lookahead", [2, 7])
@pytest.mark.parametrize(
    ("settings", "action"), [({"version": "C"}, Action.DROP), ({"version": "D", "skip": True}, Action.SKIP)]
)
def test_stream_equals_segment_with_every_action_and_several_windows(settings, action, lookahead):
    stored = make_random_policy(features=STREAMABLE, **settings)
    task_payload = decode_trajectory_payload(stored.task_payload, stored.config.objective)
    task_payload = task_payload._replace(problem=task_payload.problem._replace(window_points=100, lookahead=lookahead))
    policy = TrajectoryPolicy(stored._replace(task_payload=task_payload.to_bytes()))
    table = make_loop_table(policy.frame, np.arange(0, 86_400, 100))
    trajectories = to_trajectories(policy.segment(table).logs, policy.frame)
    assert len(trajectories.points) > 4 * policy.problem.window_points
    rng = np.random.default_rng(0)
    for _ in range(200):
        policy.parameters = rng.uniform(-2, 2, len(policy.parameters)).astype(np.float32)
        actions = run_greedy_policy(policy.model, policy.parameters, policy.problem, trajectories, 0, rng).actions
        if min(np.count_nonzero(actions == required) for required in (Action.CUT, action)) > 50:
            break
    else:
        pytest.fail(f"no circuit takes both CUT and {action.name}")
    assert_stream_equals_segment(policy, table)


@pytest.mark.parametrize("lookahead", [3, 32])
@pytest.mark.parametrize("objective", ["tracking", "routes"])
def test_stream_equals_segment_on_trajectories_near_the_length_of_the_lookahead(policies, objective, lookahead):
    policy = copy(policies[objective])
    policy.problem = policy.problem._replace(lookahead=lookahead)
    route_xy, route_seconds = sample_route_positions(policies["routes"], 12)
    point_counts = [10, 32, 33, 34, 35, 36]
    driving_seconds = 240 * np.arange(sum(point_counts))
    xy = np.column_stack([np.interp(driving_seconds, route_seconds, axis) for axis in route_xy.T])
    gap_seconds = 3600 * np.arange(len(point_counts)).repeat(point_counts)
    table = make_table(policies["routes"].frame, xy, driving_seconds + gap_seconds)
    segments = assert_stream_equals_segment(policy, table)
    assert len(segments) >= 2 * len({segment.trajectory for segment in segments})


def test_trip_policy_restarts_its_clock_within_a_shift():
    stored = make_random_policy()
    task_payload = decode_trajectory_payload(stored.task_payload, stored.config.objective)
    frame = task_payload.frame._replace(clock="trip", hours=2.0)
    policy = TrajectoryPolicy(stored._replace(task_payload=task_payload._replace(frame=frame).to_bytes()))
    table = make_loop_table(frame, np.arange(0, 43_200, 15))
    segments = assert_stream_equals_segment(policy, table)
    assert segments[-1].trajectory >= 5
    assert all(a.end_time == b.start_time for a, b in pairwise(segments))
    assert policy.segment(table).unsegmented_point_count == 0


def test_trajectory_over_the_point_limit_is_split_and_counted(monkeypatch, tmp_path):
    for module in (sampling, stream_module):
        monkeypatch.setattr(module, "SPLIT_POINTS", 100)
    policy = qrl_fed.load_policy(RUN)
    table = make_loop_table(policy.frame, np.delete(np.arange(0, 300 * 180, 180), 1))
    segments = pd.DataFrame(assert_stream_equals_segment(policy, table))
    assert (segments.points - 1).groupby(segments.trajectory).sum().tolist() == [99, 99, 99, 1]
    pd.concat([table, table[:5].assign(time=table.time[:5] + timedelta(seconds=1))]).to_csv(tmp_path / "logs.csv")
    output = run_command("segment", RUN, tmp_path / "logs.csv", "--out", tmp_path / "segments.csv")
    assert "5 points thinned out; 1 long trajectory split" in " ".join(output.split())


def test_push_time_is_independent_of_trajectory_length():
    stored = make_random_policy()
    task_payload = decode_trajectory_payload(stored.task_payload, stored.config.objective)
    frame = task_payload.frame._replace(capped=False, interval_seconds=1.0)
    task_payload = task_payload._replace(frame=frame, problem=task_payload.problem._replace(capped=False))
    stream = TrajectoryPolicy(stored._replace(task_payload=task_payload.to_bytes())).stream()
    durations = []
    for row in make_loop_table(frame, np.arange(0, 40_000, 10)).itertuples():
        start = time.thread_time()
        stream.push(row.time, lat=row.lat, lon=row.lon)
        durations.append(time.thread_time() - start)
    assert stream.end()[-1].trajectory == 0
    assert np.median(durations[-300:]) < 3 * np.median(durations[10:310])
