"""Cluster statistics, centre lines, and the files that hold them."""

import json
from dataclasses import replace
from itertools import product

import geopandas
import numpy as np
import pandas as pd
import pytest
from pyproj import Geod
from report.stored import RUN, run_command

import qrl_fed
from qrl_fed import InputError
from qrl_fed.data.frame import to_km
from qrl_fed.tasks.trajectory.inference import clusters, segment_files

POLICY = qrl_fed.load_policy(RUN)
TIMEZONE = "Asia/Kolkata"


def make_drives(*starts, with_trip_ids=False):
    """Return logs in UTC with one drive of 100 minutes from each of the local times `starts`."""
    tables = []
    for index, start in enumerate(starts):
        angles = np.arange(100) / (9 + index) + index
        time = pd.date_range(f"2024-03-05 {start}", periods=100, freq="61s", tz=TIMEZONE).tz_convert("UTC")
        lat = POLICY.frame.lat + 0.1 * np.sin(angles)
        lon = POLICY.frame.lon + 0.1 * np.cos(angles)
        tables.append(pd.DataFrame({"id": f"cab {index % 3}", "time": time, "lat": lat, "lon": lon}))
        if with_trip_ids:
            tables[-1]["trip_id"] = index
    return pd.concat(tables)


@pytest.fixture
def logs_path(tmp_path):
    make_drives("07:10", "07:30", "08:00", "17:00", "23:05").to_csv(tmp_path / "logs.csv", index=False)
    return tmp_path / "logs.csv"


def test_centre_line_omits_hours_without_data(tmp_path):
    hour = np.arange(100) / 25  # from 8:00 to 12:00, 40 km east along a parallel
    time = pd.Timestamp("2024-03-05 08:00") + pd.to_timedelta(hour, "h")
    table = pd.concat(
        pd.DataFrame({"id": index, "time": time, "lat": index / 1e4 + 1, "lon": 0.09 * hour}) for index in range(20)
    )
    qrl_fed.simulate(out=tmp_path, data=table, centres=1, clients=2, rounds=0, progress=False)
    [line] = qrl_fed.load_policy(tmp_path).segment(table).clusters.paths()
    assert line[:, 0] == pytest.approx(0.09 * np.arange(5), abs=0.03)


def compute_reference_clusters(segments, table):
    """Yield the fields of each non-empty `Cluster` but `length_km`, computed with pandas and geodesics."""
    step_tables = []
    for index, row in enumerate(segments):
        points = table[(table.id == row.taxi) & table.time.between(row.start_time, row.end_time)]
        durations = points.time.diff().dropna()
        midpoint_times = (points.time[1:] - durations / 2).dt.tz_convert(TIMEZONE)
        km = np.array(Geod(ellps="WGS84").line_lengths(points.lon.to_numpy(), points.lat.to_numpy())) / 1000
        columns = {"km": km, "hours": durations.dt.total_seconds() / 3600, "hour": midpoint_times.dt.hour}
        step_tables.append(pd.DataFrame(columns).assign(cluster=row.cluster, taxi=row.taxi, segment=index))
    for cluster, steps in pd.concat(step_tables).groupby("cluster"):
        km = steps.km.sum()
        hours = steps.hours.sum()
        windows = []
        for length, start in product(range(1, 25), range(24)):
            window_km = steps.km[(steps.hour - start) % 24 < length].sum()
            if window_km >= 0.8 * km:
                windows.append((length, -window_km, start))
        length, _, start = min(windows)
        end = (start + length) % 24 or 24
        peak_hour = steps.groupby("hour").km.sum().idxmax()
        yield cluster, steps.segment.nunique(), steps.taxi.nunique(), km, hours, km / hours, start, end, peak_hour


@pytest.mark.parametrize("with_trip_ids", [False, True])
def test_cluster_statistics_match_a_pandas_reference(monkeypatch, with_trip_ids):
    monkeypatch.setattr(clusters, "_BATCH_STEPS", 70)
    table = make_drives("07:10", "07:30", "08:00", "17:00", "23:05", "22:50", with_trip_ids=with_trip_ids)
    segments = POLICY.segment(table, timezone=TIMEZONE)
    expected = sorted(compute_reference_clusters(segments, table), key=lambda row: -row[3])
    assert len(expected) > 3
    actual = [row[:-1] for row in segments.clusters if row.segments]
    assert np.array(actual) == pytest.approx(np.array(expected), rel=1e-6)


@pytest.mark.parametrize(("start", "expected_hours"), [("23:15", (23, 1)), ("22:10", (22, 24)), ("00:10", (0, 2))])
def test_active_hours_use_local_time_and_may_cross_midnight(start, expected_hours):
    segments = POLICY.segment(make_drives(start), timezone=TIMEZONE)
    largest, empty, *_ = replace(segments, cluster=np.full(len(segments), 5)).clusters
    assert (largest.cluster, largest.from_hour, largest.to_hour) == (5, *expected_hours)
    assert (empty.segments, empty.km, empty.from_hour) == (0, 0, None)


@pytest.mark.parametrize("name", ["clusters.geojson", "clusters.csv"])
def test_cluster_file_matches_the_python_api(tmp_path, logs_path, name):
    run_command("segment", RUN, logs_path, "--clusters", tmp_path / name)
    actual = geopandas.read_file(tmp_path / name)
    expected = POLICY.segment(logs_path).clusters.to_geopandas()
    fields = list(clusters.Cluster._fields)
    assert actual[fields].apply(pd.to_numeric).to_numpy() == pytest.approx(expected[fields].to_numpy(), nan_ok=True)
    assert sorted(expected.cluster) == list(range(8))
    for cluster, line in zip(expected.cluster, actual.geometry, strict=True):
        xy = np.column_stack(to_km(POLICY.frame, *np.array(line.coords).T))
        centre = POLICY.problem.centres.xy[:, :, cluster].tolist()
        assert xy == pytest.approx(np.array([vertex for vertex in centre if centre.count(vertex) == 1]), abs=1e-3)


def test_off_route_segments_have_no_distance_and_form_no_cluster(tmp_path, logs_path):
    original = POLICY.segment(logs_path)
    removed = next(iter(original.clusters))
    is_off_route = original.cluster == removed.cluster
    segments = replace(
        original, cluster=np.where(is_off_route, -1, original.cluster), distance_km=np.where(is_off_route, np.nan, 1)
    )
    for suffix in ("csv", "geojson", "parquet"):
        qrl_fed.write_segments(segments, tmp_path / f"out.{suffix}")
    features = json.loads((tmp_path / "out.geojson").read_bytes())["features"]
    assert [feature["properties"]["distance_km"] is None for feature in features] == is_off_route.tolist()
    assert (pd.read_csv(tmp_path / "out.csv", na_filter=False).distance_km == "").tolist() == is_off_route.tolist()
    assert (
        pd.read_parquet(tmp_path / "out.parquet", dtype_backend="pyarrow").distance_km.count() == (~is_off_route).sum()
    )
    assert sorted(row.cluster for row in segments.clusters) == list(range(8))
    share = removed.km / sum(row.km for row in original.clusters)
    assert f"{removed.segments} segments, and {share:.0%} of the kilo" in " ".join(
        segment_files.describe_segmentation(segments, 150)
    )


@pytest.mark.parametrize(
    ("segments_name", "clusters_name", "message"),
    [
        ("old.csv", "clusters.parquet", ".csv, .geojson$"),
        ("old.csv", "logs.csv", "never replaced"),
        ("logs.csv", "old.csv", "never replaced"),
        ("old.csv", "sub/../old.csv", "distinct paths"),
        ("new.csv", "new.csv/clusters.csv", "distinct paths"),
        ("old.csv", "logs.csv/clusters.csv", "cannot write"),
        ("logs.csv/segments.csv", "old.csv", "cannot write"),
    ],
)
def test_neither_output_is_written_if_one_is_rejected(tmp_path, logs_path, segments_name, clusters_name, message):
    (tmp_path / "old.csv").write_text("existing")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(InputError, match=message):
        run_command(
            "segment",
            RUN,
            logs_path,
            "--out",
            tmp_path / segments_name,
            "--clusters",
            tmp_path / clusters_name,
            "--overwrite",
        )
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_command_requires_an_output_and_does_not_overwrite_by_default(tmp_path, logs_path):
    (tmp_path / "old.csv").write_text("existing")
    with pytest.raises(InputError, match="--clusters FILE"):
        run_command("segment", RUN, logs_path)
    with pytest.raises(InputError, match="--overwrite"):
        run_command("segment", RUN, logs_path, "--out", tmp_path / "new.csv", "--clusters", tmp_path / "old.csv")
    assert not (tmp_path / "new.csv").exists()
