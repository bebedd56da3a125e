"""A stored policy's `segment`, `stream` and `q_values`."""

from datetime import UTC, datetime, timedelta, timezone
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from report.stored import RUN, SMALL, make_random_policy, read_stored_policy

import qrl_fed
from qrl_fed import InputError
from qrl_fed.config import build_config
from qrl_fed.data.frame import to_km, to_trajectories
from qrl_fed.data.load import load_logs
from qrl_fed.data.split import split_logs
from qrl_fed.data.synthetic import generate_synthetic_fleet
from qrl_fed.tasks.trajectory.env.environment import run_greedy_policy
from qrl_fed.tasks.trajectory.env.episode import Action
from qrl_fed.tasks.trajectory.inference import policy as policy_module
from qrl_fed.tasks.trajectory.inference.policy import TrajectoryPolicy

POLICY = qrl_fed.load_policy(RUN)
NOON = datetime(2024, 3, 5, 12)
CAUSAL_FEATURES = ("centroid_distance", "local_variance", "jump", "segment_length", "segment_count")


def logs_to_dataframe(logs):
    taxi = np.repeat(logs.ids, np.diff(logs.offsets))
    times = logs.get_datetimes(np.arange(len(taxi)))
    return pd.DataFrame({"id": taxi, "time": times, "lat": logs.points.lat, "lon": logs.points.lon})


def make_fixes(point_count, interval_seconds, start=NOON, turns=3):
    """Return (time, lat, lon) points on circles of about 10 km around the policy's origin."""
    angles = np.linspace(0, 2 * np.pi * turns, point_count)
    frame = POLICY.frame
    times = [start + timedelta(seconds=interval_seconds * index) for index in range(point_count)]
    return list(zip(times, frame.lat + 0.1 * np.sin(angles), frame.lon + 0.1 * np.cos(angles), strict=True))


def fixes_to_dataframe(fixes, taxi="t"):
    return pd.DataFrame([(taxi, *fix) for fix in fixes], columns=["id", "time", "lat", "lon"])


def push_fixes(stream, fixes):
    return [segment for time, lat, lon in fixes for segment in stream.push(time, lat=lat, lon=lon)] + stream.end()


def collect_cut_delays(stream):
    fixes = make_fixes(200, 180)
    return {time - segment.end_time for time, lat, lon in fixes for segment in stream.push(time, lat=lat, lon=lon)}


def get_boundaries(segments):
    return [
        (row.taxi, row.trajectory, row.segment, row.start_time, row.end_time, row.points, row.cluster)
        for row in segments
    ]


@pytest.mark.parametrize("objective", ["tracking", "paper"])
def test_segmenting_the_validation_split_reproduces_the_final_scores(tmp_path, monkeypatch, objective):
    settings = SMALL | {"shots": 0, "objective": objective}
    result = qrl_fed.simulate(out=tmp_path, **settings)
    monkeypatch.setattr(policy_module, "BATCH_POINTS", 100)
    logs = logs_to_dataframe(split_logs(load_logs(build_config(**settings)), build_config(**settings)).validation)
    for optimal, score in ((False, result["rounds"][-1]), (True, result["baselines"]["optimum"])):
        actual = pd.DataFrame(qrl_fed.load_policy(tmp_path).segment(logs, optimal))
        assert len(actual) == score["segments"]
        assert actual.groupby(["taxi", "trajectory"]).segment.first().eq(0).all()
        if objective == "tracking":
            hours = (actual.end_time - actual.start_time).dt.total_seconds()
            assert np.average(actual.distance_km, weights=hours) == pytest.approx(score["od"])


def test_paper_policy_skips_other_dates_and_cannot_stream(tmp_path):
    qrl_fed.simulate(out=tmp_path, **SMALL, objective="paper")
    policy = qrl_fed.load_policy(tmp_path)
    later = fixes_to_dataframe(make_fixes(30, 600, NOON.replace(year=2025)), "a")
    actual = policy.segment(pd.concat([later, fixes_to_dataframe(make_fixes(40, 600))]))
    assert actual.unsegmented_point_count == 30
    assert {row.taxi for row in actual} == {"t"}
    assert sum(row.points - 1 for row in actual) == 39
    assert all(0 < row.distance_km < 100 for row in actual)
    with pytest.raises(InputError, match="only the dates"):
        policy.stream()


def test_segment_is_assigned_to_the_centre_with_min_mean_distance():
    fixes = make_fixes(200, 180)
    centres = POLICY.problem.centres
    times, lat, lon = zip(*fixes, strict=True)
    hours = np.array([time.hour + time.minute / 60 for time in times])
    path = np.array(to_km(POLICY.frame, np.array(lon), np.array(lat)))
    centre_positions = np.array([[np.interp(hours, centres.knots, xy) for xy in centre] for centre in centres.xy.T])
    distances = np.linalg.norm(centre_positions - path, axis=1)
    segments = list(POLICY.segment(fixes_to_dataframe(fixes)))
    assert len(segments) > 3
    for segment in segments:
        rows = slice(times.index(segment.start_time), times.index(segment.end_time) + 1)
        means = np.trapezoid(distances[:, rows]) / (segment.points - 1)
        assert (segment.cluster, segment.distance_km) == (means.argmin(), pytest.approx(means.min(), rel=1e-4))


def test_every_point_of_a_thinned_trajectory_is_in_a_segment():
    fixes = make_fixes(3000, 5)
    actual = POLICY.segment(fixes_to_dataframe(fixes))
    segments = list(actual)
    assert len(segments) > 3
    assert all(a.end_time == b.start_time for a, b in pairwise(segments))
    assert sum(row.points - 1 for row in segments) == 2999
    first_path, *other_paths = actual.paths()
    joined = np.concatenate([first_path, *(path[1:] for path in other_paths)])
    assert joined.tolist() == [[lon, lat] for _, lat, lon in fixes]


def test_distant_taxi_is_segmented_unless_all_taxis_are_distant(monkeypatch):
    logs = logs_to_dataframe(generate_synthetic_fleet(6))
    distant = fixes_to_dataframe([(time, lat + 20, lon) for time, lat, lon in make_fixes(40, 600)], "synthetic-00002b")
    expected = list(POLICY.segment(logs))
    for batch_points in (100_000, 700):
        monkeypatch.setattr(policy_module, "BATCH_POINTS", batch_points)
        actual = POLICY.segment(pd.concat([logs, distant]))
        assert [row for row in actual if row.taxi != distant.id[0]] == expected
        assert sum(row.points - 1 for row in actual if row.distance_km > 2000) == 39
        assert actual.unsegmented_point_count == 0
    with pytest.raises(InputError, match="too far from the centres"):
        POLICY.segment(distant)


def test_read_options_are_forwarded_and_validated():
    logs = fixes_to_dataframe(make_fixes(30, 600))
    assert list(POLICY.segment(logs.rename(columns={"time": "wann"}), time_column="wann")) == list(POLICY.segment(logs))
    with pytest.raises(InputError, match="time_column"):
        POLICY.segment(logs, time_colum="wann")


def test_policy_trained_with_noise_uses_the_noiseless_circuit():
    states = np.random.default_rng(0).normal(size=(3, 40, 5))
    ideal = TrajectoryPolicy(make_random_policy(features=CAUSAL_FEATURES))
    noisy = TrajectoryPolicy(make_random_policy(features=CAUSAL_FEATURES, backend="aer", noise="eagle"))
    assert noisy.q_values(states).shape == (3, 40, 2)
    assert noisy.q_values(states[2, 39]).tolist() == ideal.q_values(states)[2, 39].tolist()


@pytest.mark.parametrize("states", [[1, 2], 3, [[np.nan] * 5], "text", [[1] * 5, [1]]])
def test_invalid_states_are_rejected(states):
    with pytest.raises(InputError, match="5 finite numbers"):
        POLICY.q_values(states)


@pytest.mark.parametrize("settings", [None, {"version": "D", "skip": True, "features": CAUSAL_FEATURES}])
def test_stream_matches_batch_segmentation(settings):
    """These taxis' logs have gaps and midnights."""
    policy = TrajectoryPolicy(make_random_policy(**settings)) if settings else POLICY
    logs = logs_to_dataframe(generate_synthetic_fleet(2))
    expected = list(policy.segment(logs))
    actual = []
    for taxi, rows in logs.groupby("id"):
        actual += push_fixes(policy.stream(taxi), rows[["time", "lat", "lon"]].itertuples(index=False))
    assert len(expected) > 2 * sum(row.segment == 0 for row in expected) > 20
    assert get_boundaries(actual) == get_boundaries(expected)
    assert np.allclose([row.distance_km for row in actual], [row.distance_km for row in expected])
    assert [row[8:] for row in actual] == [row[8:] for row in expected]


def test_stream_with_drop_actions_never_retracts_a_cut():
    policy = TrajectoryPolicy(make_random_policy(version="C", features=CAUSAL_FEATURES))
    fixes = make_fixes(230, 180, turns=6)
    paths = to_trajectories(policy.segment(fixes_to_dataframe(fixes)).logs, policy.frame)
    for seed in range(100):  # the first random circuit that both drops and cuts
        policy.parameters = np.random.default_rng(seed).uniform(-2, 2, len(policy.parameters)).astype(np.float32)
        actions = run_greedy_policy(
            policy.model, policy.parameters, policy.problem, paths, 0, np.random.default_rng(0)
        ).actions
        if np.count_nonzero(actions[:60] == Action.CUT) > 3 and np.count_nonzero(actions[:60] == Action.DROP) > 12:
            break
    else:
        pytest.fail("no circuit both drops and cuts")
    actual = push_fixes(policy.stream("t"), fixes[:60])[:-1]
    assert len(actual) > 2
    assert get_boundaries(actual) == get_boundaries(policy.segment(fixes_to_dataframe(fixes)))[: len(actual)]


@pytest.mark.parametrize(
    ("features", "lookahead", "expected_delay"), [("lookahead", 2, 2), ("lookahead", 8, 8), ("forecast", 8, 2)]
)
def test_cut_is_reported_as_soon_as_the_points_that_the_policy_reads_have_arrived(features, lookahead, expected_delay):
    policy = TrajectoryPolicy(make_random_policy(features=features, model="linear"))
    policy.problem = policy.problem._replace(lookahead=lookahead)
    policy.parameters = np.zeros_like(policy.parameters)
    policy.parameters[-1] = 1  # the bias of CUT
    assert collect_cut_delays(policy.stream()) == {expected_delay * timedelta(minutes=3)}


def test_stored_policy_reports_a_cut_two_points_later():
    assert collect_cut_delays(POLICY.stream()) == {timedelta(minutes=6)}


def test_stream_splits_at_local_midnight():
    fixes = make_fixes(60, 120, datetime(2024, 3, 5, 23, tzinfo=timezone(timedelta(hours=8))), turns=1)
    actual = push_fixes(POLICY.stream("t"), fixes)
    assert [row.start_time.hour for row in actual if row.segment == 0] == [23, 0]
    assert get_boundaries(actual) == get_boundaries(POLICY.segment(fixes_to_dataframe(fixes)))


def test_policy_defaults_to_its_training_timezone():
    stored = read_stored_policy()
    config = stored.config.model_copy(update={"timezone": "Asia/Shanghai"})
    policy = TrajectoryPolicy(stored._replace(config=config))
    local = make_fixes(60, 120, datetime(2024, 3, 5, 23, tzinfo=timezone(timedelta(hours=8))), turns=1)
    in_utc = [(time.astimezone(UTC), lat, lon) for time, lat, lon in local]
    expected = get_boundaries(POLICY.segment(fixes_to_dataframe(local)))
    assert expected != get_boundaries(POLICY.segment(fixes_to_dataframe(in_utc)))
    assert (
        expected
        == get_boundaries(policy.segment(fixes_to_dataframe(in_utc)))
        == get_boundaries(push_fixes(policy.stream("t"), in_utc))
    )


def test_training_on_a_dataframe_matches_training_on_the_same_logs(tmp_path):
    result = qrl_fed.simulate(out=tmp_path, **SMALL, data=logs_to_dataframe(generate_synthetic_fleet(SMALL["taxis"])))
    assert result["parameters"] == qrl_fed.simulate(**SMALL)["parameters"]
    assert qrl_fed.load_policy(tmp_path).parameters.tolist() == result["parameters"]
    with pytest.raises(InputError, match="takes a path, not a dict"):
        qrl_fed.load_policy(result)


def test_stream_counts_and_ignores_invalid_points():
    fixes = make_fixes(80, 120)
    stream = POLICY.stream()
    time, lat, lon = fixes[40]
    next_second = time + timedelta(seconds=1)
    invalid_fixes = {
        "unreadable": (next_second, None, np.nan),
        "out_of_range": (next_second, 400, lon),
        "zero_position": (next_second, 0, 0),
        "not_later": (time, lat, lon),
        "teleport": (next_second, lat + 0.3, lon),
    }
    assert push_fixes(stream, [*fixes[:41], *invalid_fixes.values(), *fixes[41:]]) == push_fixes(POLICY.stream(), fixes)
    assert stream.dropped == dict.fromkeys(invalid_fixes, 1)


def test_stream_recovers_from_a_far_future_timestamp():
    fixes = make_fixes(40, 120)
    stream = POLICY.stream()
    segments = push_fixes(stream, [*fixes[:20], (datetime(2099, 1, 1), *fixes[20][1:]), *fixes[20:]])
    assert (segments[-1].end_time, stream.dropped) == (fixes[-1][0], {"too_short": 1})


def test_stream_recovers_from_outliers_at_the_start():
    (time, lat, lon), *fixes = make_fixes(40, 120)
    stream = POLICY.stream()
    assert push_fixes(stream, [(time, -lat, lon), (time, lat + 1, lon), *fixes]) == push_fixes(POLICY.stream(), fixes)
    assert stream.dropped == {"outside_area": 1, "teleport": 1}


def test_stream_raises_if_no_point_is_near_the_centres():
    with pytest.raises(InputError, match="check their order"):
        push_fixes(POLICY.stream(), [(time, lon, lat) for time, lat, lon in make_fixes(20, 60)])


def test_only_live_non_causal_features_prevent_streaming():
    assert (
        TrajectoryPolicy(make_random_policy(features=(*CAUSAL_FEATURES[:4], "progress"), layers=2)).stream().end() == []
    )
    with pytest.raises(InputError, match="cannot stream: it sees progress"):
        TrajectoryPolicy(make_random_policy(features=("progress", *CAUSAL_FEATURES[:4]))).stream()
