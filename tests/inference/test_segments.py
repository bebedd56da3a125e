"""Segment files: their formats, and which paths may be written."""

import csv
import json
import os
import shutil
import subprocess
import sys
from datetime import datetime, timedelta

import geopandas
import numpy as np
import pandas as pd
import pyproj
import pytest
import shapely
from report.stored import RUN, run_command

import qrl_fed
from qrl_fed import InputError
from qrl_fed.experiments.outputs import ROUNDS_CSV, RUNS_CSV, SUMMARY_CSV, SUMMARY_FILE, TESTS_CSV
from qrl_fed.storage.policy import read_validated_policy
from qrl_fed.tasks.trajectory.inference.lines import to_geojson_geometry
from qrl_fed.tasks.trajectory.inference.policy import TrajectoryPolicy

POLICY = qrl_fed.load_policy(RUN)
TAXI_IDS = ["007", "<b>", "=1+1", 'Zoë, "Z"']


def write_logs(path, utc_offset=""):
    start_time = datetime(2024, 3, 5, 8, 0, 0, 250_000)
    rows = []
    for phase, taxi in enumerate(TAXI_IDS):
        for index in range(100):
            time = start_time + timedelta(minutes=2 * index)
            lat = POLICY.frame.lat + 0.1 * np.sin(index / 9 + phase)
            lon = POLICY.frame.lon + 0.1 * np.cos(index / 9)
            rows.append((taxi, f"{time}{utc_offset}", lat, lon))
    pd.DataFrame(rows, columns=["id", "time", "lat", "lon"]).round(6).to_csv(path, index=False)
    return path


@pytest.fixture
def logs(tmp_path):
    return write_logs(tmp_path / "logs.csv")


@pytest.mark.parametrize("utc_offset", ["", "+05:30"])
@pytest.mark.parametrize("suffix", ["geojson", "parquet", "python"])
def test_geopandas_reads_the_original_ids_times_and_coordinates(tmp_path, suffix, utc_offset):
    logs = write_logs(tmp_path / "logs.csv", utc_offset)
    output_path = tmp_path / f"it's new.{suffix}"
    if suffix == "python":
        actual = POLICY.segment(logs).to_geopandas()
    else:
        run_command("segment", RUN, logs, "--out", output_path)
        actual = (geopandas.read_parquet if suffix == "parquet" else geopandas.read_file)(output_path)
    table = pd.read_csv(logs, dtype={"id": str}, parse_dates=["time"])
    assert actual.crs.equals("OGC:CRS84", ignore_axis_order=True)
    assert list(actual.taxi.unique()) == TAXI_IDS
    assert actual.cluster.tolist() == [segment.cluster for segment in POLICY.segment(logs)]
    assert len(actual) > 2 * len(TAXI_IDS)
    for row in actual.itertuples():
        points = table[(table.id == row.taxi) & table.time.between(row.start_time, row.end_time)]
        assert len(points) == row.points
        assert np.array_equal(row.geometry.coords, points[["lon", "lat"]])
        assert row.geometry.coords[-1] == (row.end_lon, row.end_lat)


@pytest.mark.parametrize("suffix", ["geojson", "parquet", "python"])
def test_segments_have_valid_geometries_trip_ids_lengths_and_speeds(tmp_path, logs, suffix):
    table = pd.read_csv(logs, dtype={"id": str})
    table["order_id"] = [f"o{index // 50}" for index in table.index]
    table.loc[table.order_id == "o3", ["lat", "lon"]] = POLICY.frame.lat, POLICY.frame.lon  # a parked taxi
    segments = POLICY.segment(table)
    actual = segments.to_geopandas()
    if suffix != "python":
        qrl_fed.write_segments(segments, output_path := tmp_path / f"out.{suffix}")
        actual = (geopandas.read_parquet if suffix == "parquet" else geopandas.read_file)(output_path)
    assert actual.is_valid.all()
    assert set(actual.trip_id[actual.geom_type == "Point"]) == {"o3"}
    assert list(actual.trip_id.unique()) == list(table.order_id.unique())
    for rows in (segments.clusters.to_geopandas(), actual):
        expected_km = [pyproj.Geod(ellps="WGS84").geometry_length(line) / 1000 for line in rows.geometry]
        assert rows.length_km.tolist() == pytest.approx(expected_km, rel=1e-4)
    hours = (actual.end_time - actual.start_time).dt.total_seconds() / 3600
    assert actual.speed_kmh.tolist() == pytest.approx((actual.length_km / hours).tolist())


def test_line_that_starts_on_the_180th_meridian_is_valid():
    assert shapely.geometry.shape(to_geojson_geometry(np.array([[180.0, 10], [-179, 11]]))).is_valid


def test_segment_and_stream_use_the_stored_limits_and_source_timezone():
    stored = read_validated_policy(RUN)
    settings = {"max_gap_minutes": 90, "max_speed_kmh": 900, "source_timezone": "Asia/Tokyo", "timezone": "UTC"}
    policy = TrajectoryPolicy(stored._replace(config=stored.config.model_copy(update=settings)))
    times = [datetime(2024, 3, 5, 10) + timedelta(minutes=minutes) for minutes in (*range(6), *range(80, 86))]
    table = pd.DataFrame(
        {
            "id": "a",
            "time": times,
            "lat": POLICY.frame.lat + np.arange(12) / 10,
            "lon": POLICY.frame.lon,
            "trip_id": "t",
        }
    )
    segments = list(policy.segment(table))
    assert (segments[0].start_time.isoformat(), segments[-1].end_time.minute) == ("2024-03-05T01:00:00+00:00", 25)
    stream = policy.stream("a")
    streamed = [
        segment
        for row in table.itertuples()
        for segment in stream.push(row.time, lat=row.lat, lon=row.lon, trip_id="t")
    ]
    streamed += stream.push(times[-1], lat=POLICY.frame.lat, lon=POLICY.frame.lon, trip_id="next")
    assert [row._replace(distance_km=0) for row in streamed] == [row._replace(distance_km=0) for row in segments]
    with pytest.raises(InputError, match="no trajectory"):
        policy.segment(table, max_gap_minutes=60)


def test_geo_interface_equals_the_geojson_file(tmp_path, logs):
    qrl_fed.write_segments(segments := POLICY.segment(logs), tmp_path / "out.geojson")
    assert segments.__geo_interface__ == json.loads((tmp_path / "out.geojson").read_bytes())
    assert geopandas.GeoDataFrame.from_features(segments).geometry.tolist() == segments.to_geopandas().geometry.tolist()


def test_missing_geopandas_error_has_the_install_command(monkeypatch, logs):
    monkeypatch.setitem(sys.modules, "geopandas", None)
    with pytest.raises(InputError, match=r"`geo` extra.* pip install"):
        POLICY.segment(logs).to_geopandas()


def test_csv_preserves_utc_offsets_and_escapes_formulas(tmp_path):
    logs = write_logs(tmp_path / "logs.csv", "+05:30")
    output_path = tmp_path / "new" / "segments.CSV"
    output = run_command("segment", RUN, logs, "--out", output_path, "--optimal")
    rows = list(csv.DictReader(output_path.read_text("utf-8").splitlines()))
    assert list(dict.fromkeys(row["taxi"] for row in rows)) == ["007", "<b>", "'=1+1", 'Zoë, "Z"']
    assert rows[0]["start_time"] == "2024-03-05T08:00:00.250000+05:30"
    assert [int(row["points"]) for row in rows] == [segment.points for segment in POLICY.segment(logs, optimal=True)]
    assert f"{len(rows)} segments of 4 taxis, from 400 points" in output


def test_existing_file_is_replaced_only_with_overwrite(tmp_path, logs):
    output_path = tmp_path / "segments.geojson"
    output_path.write_text("existing")
    with pytest.raises(InputError, match="--overwrite"):
        run_command("segment", RUN, logs, "--out", output_path)
    with pytest.raises(InputError, match="exists"):
        qrl_fed.write_segments(POLICY.segment(logs), output_path)
    assert output_path.read_text() == "existing"
    run_command("segment", RUN, logs, "--out", output_path, "--overwrite")
    assert json.loads(output_path.read_bytes())["type"] == "FeatureCollection"
    assert sorted(tmp_path.iterdir()) == [logs, output_path]


def test_invalid_paths_are_rejected(tmp_path, logs):
    before = logs.read_bytes()
    for run_directory, output_path, message in [
        (RUN, tmp_path / "segments.xlsx", ".csv, .geojson, .parquet"),
        (RUN, logs / "segments.csv", "cannot write"),
        (RUN, logs, "never replaced"),
        (tmp_path, tmp_path / "segments.csv", "no policy.msgpack"),
        (logs, tmp_path / "segments.csv", "not a qrl-fed policy"),
    ]:
        with pytest.raises(InputError, match=message):
            run_command("segment", run_directory, logs, "--out", output_path, "--overwrite")
    assert (list(tmp_path.iterdir()), logs.read_bytes()) == ([logs], before)


def test_input_logs_and_run_files_are_never_replaced(tmp_path):
    logs_directory = tmp_path / "logs"
    run_directory = shutil.copytree(RUN, tmp_path / "run")
    (logs_directory / "deep").mkdir(parents=True)
    nested_log = write_logs(logs_directory / "deep" / "jan.csv")
    linked_log = write_logs(tmp_path / "feb.csv")
    (logs_directory / "feb.csv").symlink_to(linked_log)
    (tmp_path / "symlink").symlink_to(logs_directory)
    os.link(nested_log, tmp_path / "hard.csv")
    (tmp_path / "policy.csv").symlink_to(run_directory / "policy.msgpack")
    before = nested_log.read_bytes()
    segments = qrl_fed.load_policy(run_directory).segment(logs_directory)
    for name in ("logs/deep/jan.csv", "feb.csv", "symlink/deep/jan.csv", "hard.csv", "policy.csv"):
        with pytest.raises(InputError, match="never replaced"):
            run_command("segment", run_directory, logs_directory, "--out", tmp_path / name, "--overwrite")
        with pytest.raises(InputError, match="never replaced"):
            qrl_fed.write_segments(segments, tmp_path / name, overwrite=True)
    for _ in range(2):  # a file that the user wrote in the run directory may be replaced
        qrl_fed.write_segments(segments, run_directory / "segments.csv", overwrite=True)
    assert nested_log.read_bytes() == linked_log.read_bytes() == before


@pytest.mark.parametrize("lon_sign", [1, -1])
def test_geojson_lines_are_split_at_the_180th_meridian(lon_sign):
    line = np.array([[179, 10], [179.5, 10], [-178.5, 14], [-178, 14]]) * [lon_sign, 1]
    parts = np.array([[[179, 10], [179.5, 10], [180, 11]], [[-180, 11], [-178.5, 14], [-178, 14]]]) * [lon_sign, 1]
    assert to_geojson_geometry(line) == {"type": "MultiLineString", "coordinates": parts.tolist()}


def test_segmenting_needs_neither_pandas_nor_flower(tmp_path, logs):
    program = "import sys; sys.modules.update(pandas=None, pyarrow=None, flwr=None); import qrl_fed.cli as c; c.main()"
    output_path = tmp_path / "segments.parquet"
    subprocess.run([sys.executable, "-c", program, "segment", RUN, logs, "--out", output_path], check=True)
    assert len(pd.read_parquet(output_path)) == len(POLICY.segment(logs))


@pytest.mark.parametrize("name", [RUNS_CSV, ROUNDS_CSV, TESTS_CSV, SUMMARY_CSV])
def test_experiment_tables_are_never_replaced(tmp_path, logs, name):
    for file in (SUMMARY_FILE, name):
        (tmp_path / file).touch()
    with pytest.raises(InputError, match="never replaced"):
        run_command("segment", RUN, logs, "--out", tmp_path / name, "--overwrite")
