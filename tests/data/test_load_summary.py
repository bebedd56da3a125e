"""The load summary of runs and devices, and the time zone in which they read their logs."""

import json
from datetime import UTC, datetime, timedelta

import pandas as pd
import pytest
from data.fleets import Row, format_table, make_rows, write_file
from report.stored import RUN, read_stored_policy, run_command

import qrl_fed
from qrl_fed.config import build_config, build_read_settings
from qrl_fed.data.read import read_logs
from qrl_fed.data.split import split_logs
from qrl_fed.tasks.trajectory.client import decode_trajectory_payload
from qrl_fed.tasks.trajectory.client_data import DeviceLogs
from qrl_fed.tasks.trajectory.inference.policy import TrajectoryPolicy

TINY_SETTINGS = {"clients": 2, "rounds": 1, "episodes": 1, "centres": 2}
UNREADABLE_LINE = "t0,2024-03-15 13:00:00,41.153.600,-8.6\n"


def make_fleet(distant_ids=()):
    """Make 30 taxis, of which those in `distant_ids` are 10° north of the others."""
    rows = []
    for index in range(30):
        lat = 41 + index / 100
        if f"t{index}" in distant_ids:
            lat += 10
        rows += make_rows(f"t{index}", 20, lat=lat, minutes=3)
    return rows


@pytest.fixture
def split(tmp_path):
    return split_logs(read_logs(write_file(tmp_path / "clean.csv", format_table(make_fleet()))), build_config())


def test_console_result_and_report_show_the_same_counts(tmp_path, split):
    distant_ids = split.validation.ids[:1] + split.clients.ids[:5]
    path = write_file(
        tmp_path / "logs.csv", format_table(make_fleet(distant_ids) + make_rows("brief", 4)) + UNREADABLE_LINE
    )
    settings = [argument for key, value in TINY_SETTINGS.items() for argument in ("--set", f"{key}={value}")]
    output = run_command("simulate", "--data", path, "--out", tmp_path / "run", *settings)
    result_text = (tmp_path / "run" / "result.json").read_text()
    page = (tmp_path / "run" / "report.html").read_text()
    data = json.loads(result_text)["data"]
    assert (data["reference"], data["validation"]) == (3, 2)
    assert data["account"]["parts"]["clients"] == {
        "taxis": 19,
        "points": 380,
        "taxis_outside": 5,
        "points_outside": 100,
        "points_thinned": 0,
        "trajectories_split": 0,
    }
    assert data["account"]["reading"]["dropped"] == {"unreadable": 1, "too_short": 4}
    assert data["account"]["reading"]["taxis_dropped"] == {"too_short": 1}
    for expected_text in (
        "id = taxi_id",
        "30 kept of 31 read",
        "600 kept of 605 read",
        "5 taxis and 100 points",
        "2 validation",
    ):
        assert expected_text in output
        assert expected_text in page
    assert "41.153.600" in output
    assert data["account"]["reading"]["examples"] == {"unreadable": "##.###.###"}
    assert "41.153.600" not in result_text + page


def test_private_load_summary_does_not_depend_on_client_logs(tmp_path, split, caplog):
    client = split.clients.ids[0]
    texts = format_table(make_fleet()), format_table(make_fleet([client])) + UNREADABLE_LINE.replace("t0", client)
    runs = [
        qrl_fed.simulate(data=write_file(tmp_path / "logs.csv", text), privacy_epsilon=1, **TINY_SETTINGS)
        for text in texts
    ]
    assert runs[0]["data"] == runs[1]["data"]
    assert list(runs[0]["data"]["account"]["parts"]) == ["reference", "validation"]
    assert ["41.153.600" in record.message for record in caplog.records if "dropped" in record.message] == [True]


def test_new_policy_converts_aware_times_to_local_and_released_policy_does_not():
    stored = read_stored_policy()
    frame = decode_trajectory_payload(stored.task_payload, "tracking").frame
    new_config = stored.config.model_copy(update={"timezone": None})
    local_rows = make_rows("a", 60, datetime(2024, 3, 5, 22), minutes=4, lat=frame.lat, lon=frame.lon)
    # The frame is at 40° west, where local time is UTC-3.
    aware_rows = [row._replace(time=(row.time + timedelta(hours=3)).replace(tzinfo=UTC)) for row in local_rows]

    def get_cuts(segments):
        return [(segment.start_time.replace(tzinfo=None), segment.cluster) for segment in segments]

    def segment_stream_and_batch(policy, rows):
        stream = policy.stream("a")
        streamed = [segment for row in rows for segment in stream.push(row.time, lat=row.lat, lon=row.lon)]
        streamed += stream.end()
        assert get_cuts(streamed) == get_cuts(policy.segment(pd.DataFrame(rows, columns=Row._fields)))
        return get_cuts(streamed)

    policy = TrajectoryPolicy(stored._replace(config=new_config))
    released_policy = qrl_fed.load_policy(RUN)
    assert segment_stream_and_batch(policy, aware_rows) == segment_stream_and_batch(policy, local_rows)
    naive_utc_rows = [row._replace(time=row.time.replace(tzinfo=None)) for row in aware_rows]
    assert (
        segment_stream_and_batch(released_policy, aware_rows)
        == segment_stream_and_batch(released_policy, naive_utc_rows)
        != segment_stream_and_batch(policy, aware_rows)
    )


@pytest.mark.parametrize(
    ("device_timezone", "server_timezone", "expected_hour"),
    [(None, None, 9), (None, "as-written", 0), ("Europe/Rome", "Asia/Tokyo", 2)],
)
def test_device_logs_load_summary_and_uses_server_timezone_unless_it_sets_one(
    tmp_path, device_timezone, server_timezone, expected_hour
):
    rows = make_rows("a", start=datetime(2024, 7, 1), lat=35.6, lon=139.7)
    messages = []
    path = write_file(tmp_path / "log.csv", format_table(rows + rows[:1], "a,{0.unix},{0.lat},{0.lon}"))
    device = DeviceLogs(path, build_read_settings(timezone=device_timezone), messages.append)
    task_payload = decode_trajectory_payload(read_stored_policy().task_payload, "tracking")
    task_payload = task_payload._replace(
        frame=task_payload.frame._replace(lon=139.7, lat=35.6), timezone=server_timezone
    )
    assert device.get_trajectories(0, task_payload).points[0, 2] == expected_hour
    assert "12 kept of 13 read" in messages[0]
    assert "1 taxi, 12 points" in messages[-1]


def test_device_with_sparse_logs_waits_for_the_server_limits(tmp_path):
    path = write_file(tmp_path / "log.csv", format_table(make_rows("a", start=datetime(2024, 7, 1), minutes=120)))
    device = DeviceLogs(path, build_read_settings(), [].append)
    task_payload = decode_trajectory_payload(read_stored_policy().task_payload, "tracking")
    task_payload = task_payload._replace(frame=task_payload.frame._replace(lon=-8.6, lat=41.1))
    with pytest.raises(ValueError, match="set max_gap_minutes=180"):
        device.get_trajectories(0, task_payload)
    assert len(device.get_trajectories(0, task_payload._replace(max_gap_minutes=180)).points) == 12
    with pytest.raises(ValueError, match="set max_gap_minutes=180"):
        DeviceLogs(path, build_read_settings(max_gap_minutes=90), [].append)
