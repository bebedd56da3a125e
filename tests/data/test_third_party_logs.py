"""Logs of AIS, Movebank, ride-hailing, GTFS-realtime and loggers mean what their authors meant."""

import json
import re
from datetime import UTC, datetime, timedelta

import pandas as pd
import pytest
from data.fleets import HEADER, ROWS, START, Row, format_table, make_rows, mark_as_utc, to_rows, write_file
from data.test_column_selection import FLEET, make_fleet, read_with_columns

from qrl_fed.common.errors import InputError
from qrl_fed.config import build_config, build_read_settings
from qrl_fed.data.load_summary import describe_logs
from qrl_fed.data.read import read_logs
from qrl_fed.storage.migrations import load_stored_config


@pytest.fixture
def read(tmp_path):
    return lambda text, **options: read_logs(write_file(tmp_path / "logs.csv", text), build_read_settings(**options))


def format_with_column(name, get_cell, rows=FLEET):
    lines = [f"{row.id},{row.time},{row.lat},{row.lon},{get_cell(index)}" for index, row in enumerate(rows)]
    return "\n".join([f"{HEADER},{name}", *lines])


@pytest.mark.parametrize(
    "columns",
    [
        "VesselName=shift MMSI=id time lat lon",
        "vehicle_label=shift device_id=id time lat lon",
        "tag-local-identifier=shift individual-local-identifier=id time lat lon",
        "id timestamp=later vehicle_timestamp=time lat lon",
        "vehicle_name=shift vehicle_uuid=id time_received=time lat lon",
        "id feed_time=later report_time=time lat lon",
        "VehicleRef=id ValidUntilTime=later RecordedAtTime=time lat lon",
        "VesselName=shift IMO=id TSTAMP=time lat lon",
        "trj_id=id pingtimestamp=time rawlat=lat rawlng=lon flat=constant gallon=row",
        "id time lat lon order=row ride_id=constant journey_id=empty",
    ],
)
def test_identifier_and_vehicle_time_are_selected(tmp_path, columns):
    logs = read_with_columns(tmp_path, columns)
    assert (to_rows(logs), logs.trips) == (FLEET, False)


@pytest.mark.parametrize("name", ["order_id", "RideID", "taxiorderid", "vehicle.trip.tripId"])
def test_trip_column_makes_trips(tmp_path, name):
    logs = read_with_columns(tmp_path, f"driver_id=id {name}=shift time lat lon")
    assert logs.trip_ids == ["V0-0", "V0-1", "V1-2", "V1-3", "V2-4", "V2-5"]


def test_points_between_trips_do_not_span_a_trip(read):
    text = format_with_column("order_id", lambda index: "o1" if 12 <= index < 24 else "", make_rows("a", 36))
    assert read(text).trip_ids == [None, "o1", None]
    assert not read(text, trip_column="none").trips


@pytest.mark.parametrize(
    ("name", "valid", "invalid", "dropped_count"),
    [
        ("visible", "true", "false", 3),
        ("manually-marked-outlier", "", "TRUE", 3),
        ("gps_valid", "1", "0", 3),
        ("status", "A", "V", 3),
        ("fix_quality", "2", "0", 3),
        ("VALID", "SPS", "NO FIX", 3),
        ("status", "O", "V", 0),
        ("status", "1", "0", 0),
    ],
)
def test_flagged_rows_are_dropped_and_counted(read, name, valid, invalid, dropped_count):
    logs = read(format_with_column(name, lambda index: invalid if index % 24 == 5 else valid))
    assert logs.dropped.get("flagged_invalid", 0) == dropped_count
    assert len(to_rows(logs)) == len(FLEET) - dropped_count


def test_movebank_outlier_that_was_marked_valid_is_kept(read):
    names = "visible,algorithm-marked-outlier,manually-marked-valid"
    cells = {0: "false,true,", 1: "true,true,true"}
    assert to_rows(read(format_with_column(names, lambda index: cells.get(index, "true,,")))) == FLEET[1:]


def test_valid_column_without_flags_is_rejected(read):
    with pytest.raises(InputError, match=r"valid_column.*no effect"):
        read(format_with_column("quality", lambda index: "high"), valid_column="quality")


def test_valid_column_names_a_flag_in_a_dataframe():
    dataframe = pd.DataFrame(FLEET).assign(usable=[False] + [True] * (len(FLEET) - 1))
    assert to_rows(read_logs(dataframe, build_read_settings(valid_column="usable"))) == FLEET[1:]


def test_stored_run_of_format_3_reads_its_file_as_before(tmp_path):
    lines = [f"{row.id},x{row.id},{index // 12},0,{row.time},{row.lat},{row.lon}" for index, row in enumerate(FLEET)]
    path = write_file(tmp_path / "logs.csv", "\n".join(["VesselName,MMSI,order_id,valid,time,lat,lon", *lines]))
    stored = build_config(data=path, timezone="Europe/Rome").model_dump(exclude={"column_rules"})
    logs = read_logs(path, load_stored_config(stored, "checkpoint"))
    assert (to_rows(logs), logs.trips) == (FLEET, False)


def test_source_timezone_follows_daylight_saving(read):
    rows = make_rows("a", start=datetime(2024, 1, 5, 8)) + make_rows("b", start=datetime(2024, 7, 5, 8))
    logs = read(format_table(rows), source_timezone="America/New_York", timezone="UTC")
    assert [row.time.isoformat() for row in to_rows(logs)[::12]] == [
        "2024-01-05T13:00:00+00:00",
        "2024-07-05T12:00:00+00:00",
    ]


def test_timezone_without_effect_is_rejected(read):
    for timezone in ("Europe/Rome", "as-written"):
        with pytest.raises(InputError, match=r"no effect.*set source_timezone"):
            read(format_table(), timezone=timezone)
    with pytest.raises(InputError, match=r"source_timezone.*no effect"):
        read(format_table(mark_as_utc(ROWS)), source_timezone="Europe/Rome")
    with pytest.raises(InputError, match="needs data"):
        build_config(timezone="Europe/Rome")


def test_as_written_keeps_a_column_named_utc_in_utc(read):
    assert to_rows(read(format_table(header="id,time_utc,lat,lon"), timezone="as-written")) == mark_as_utc(ROWS)


def test_empty_scenario_is_rejected(tmp_path):
    with pytest.raises(InputError, match="is empty"):
        build_config(write_file(tmp_path / "job.toml", "# rounds = 3\n"))


def format_with_positions(convert):
    return format_table(row._replace(lat=convert(row.lat), lon=convert(row.lon)) for row in ROWS)


def format_with_serials(template):
    return format_table(
        row._replace(time=template.format((row.time - datetime(1899, 12, 30)) / timedelta(1))) for row in ROWS
    )


def format_with_day_fractions():
    rows = [row._replace(time=(row.time - MIDNIGHT) / timedelta(1)) for row in ROWS]
    return format_table(rows, "{0.id},45366,{0.time:.8f},{0.lat},{0.lon}", "id,date,time,lat,lon")


def format_with_trip_ends():
    header = "id,pickup_datetime,pickup_lat,pickup_lon,dropoff_datetime,dropoff_lat,dropoff_lon"
    line = "{0.id},{0.time},{0.lat},{0.lon},{0.time:%F %H:%M}:30,{0.lat:.5f}1,{0.lon:.5f}1"
    return format_table(line=line, header=header)


MIDNIGHT = datetime(2024, 3, 15)
SPARSE_ROWS = make_rows("a", 24, MIDNIGHT, minutes=120)
DAILY_ROWS = make_rows("a", 24, MIDNIGHT, minutes=1440)
FLIGHT_ROWS = [row._replace(lat=40 + index / 8) for index, row in enumerate(make_rows("a", 30))]
# Maps the cause that an error must name to the file, and to the rows that the advised settings must give.
REFUSALS = {
    "120 minutes apart": (format_table(SPARSE_ROWS), SPARSE_ROWS),
    "a day or a trip has too few points": (format_table(DAILY_ROWS), DAILY_ROWS),
    "km/h, over the limit of 200": (format_table(FLIGHT_ROWS), FLIGHT_ROWS),
    "trips are too short": (format_with_column("trip_id", lambda index: index // 4), FLEET),
    "flags most rows": (format_with_column("valid", lambda index: 0), FLEET),
    "two columns": (format_with_column("order_id,ride_id", lambda index: f"{index // 12},{index // 24}"), FLEET),
    "ddmm.mmmm": (format_with_positions(lambda degrees: round(40 * int(degrees) + 60 * degrees, 4)), ROWS),
    "semicircles": (format_with_positions(lambda degrees: round(degrees * 2**31 / 180)), ROWS),
    "serial date": (format_with_serials("{:.6f}"), ROWS),
    "'0.49.*serial date": (format_with_day_fractions(), ROWS),
    "two ends of a trip.*pickup_datetime": (format_with_trip_ends(), ROWS),
    "45366 ": (format_table(line="{0.id},45366,{0.time:%X},{0.lat},{0.lon}", header="id,date,time,lat,lon"), ROWS),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_refusal_names_the_cause_and_settings_that_work(read, cause):
    text, expected = REFUSALS[cause]
    with pytest.raises(InputError, match=cause) as error:
        read(text)
    settings = re.search(r"set ((?:\w+=\w+ ?)+)", str(error.value))[1]
    logs = read(text, **dict(setting.split("=") for setting in settings.split()))
    assert [row._replace(lat=round(row.lat, 5), lon=round(row.lon, 5)) for row in to_rows(logs)] == expected


def test_fit_timestamps_are_not_read_as_unix_times(read):
    fit_epoch = datetime(1989, 12, 31)
    text = format_table(
        Row(row.id, (row.time - fit_epoch) // timedelta(seconds=1), row.lat * 2**31 // 180, row.lon * 2**31 // 180)
        for row in ROWS
    )
    with pytest.raises(InputError, match="set date_format=fit"):
        read(text, coordinate_unit="semicircles")
    logs = read(text, coordinate_unit="semicircles", date_format="fit")
    assert [row.time for row in to_rows(logs)] == [row.time for row in mark_as_utc(ROWS)]


def test_nmea_date_and_time_are_read_with_the_advised_format(read):
    text = format_table(line="{0.id},{0.time:%d%m%y,%H%M%S}.00,{0.lat},{0.lon}", header="id,date,time,lat,lon")
    with pytest.raises(InputError, match="NMEA") as error:
        read(text)
    assert to_rows(read(text, date_format=re.search("'(%.*?)'", str(error.value))[1])) == ROWS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("$GPRMC,080000.00,A,5536.0000,N,01230.0000,E,0.1,2.0,150324,,,A*6A\n", "NMEA sentences"),
        ('<?xml version="1.0"?>\n<Siri></Siri>\n', "is XML"),
        ('2024-03-15T08:00:00Z\t* \t{"tst":1710489600,"lat":55.6,"lon":12.5}\n', "OwnTracks"),
        ("DATE,TIME,LATITUDE N/S,LONGITUDE E/W,HEIGHT\n240315,080000,55.6N,12.5E,1\n", "'LATITUDE N/S', "),
    ],
)
def test_unsupported_text_is_rejected_with_its_cause(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_summary_advises_a_limit_if_most_points_are_dropped(read):
    logs = read(format_table(SPARSE_ROWS + make_rows("b")))
    assert "set max_gap_minutes=180" in describe_logs(logs)


def test_feed_snapshots_with_different_keys_are_read_together(tmp_path):
    fleet = mark_as_utc(make_fleet())
    for index in range(24):
        entities = [
            {
                "id": str(number),
                "vehicle": ({"stopId": index} if index % 2 else {})
                | {
                    "position": {"latitude": row.lat, "longitude": row.lon},
                    "timestamp": row.unix,
                    "vehicle": {"id": row.id, "label": "9"},
                },
            }
            for number, row in enumerate(fleet[index::24])
        ]
        header = {"timestamp": START.replace(tzinfo=UTC).timestamp() + 60 * index + 26}
        write_file(tmp_path / f"{index}.json", json.dumps({"header": header, "entity": entities}))
    logs = read_logs(tmp_path)
    assert (to_rows(logs), len(logs.layout_descriptions)) == (fleet, 1)


def test_time_with_an_offset_and_a_zone_name_is_read(read):
    assert to_rows(read(format_table(line="{0.id},{0.time}.000000000 +0000 UTC,{0.lat},{0.lon}"))) == mark_as_utc(ROWS)


@pytest.mark.parametrize(
    "document",
    [
        {"semanticSegments": [{"timelinePath": [{"point": "50.1°, 9.0°", "time": str(START)}]}]},
        [{"id": 1, "time": str(row.time), "position": [row.lon, row.lat]} for row in ROWS],
        {"header": {"timestamp": 1710518426}, "entity": []},
    ],
)
def test_nested_json_is_named_and_no_column_setting_is_advised(read, document):
    with pytest.raises(InputError, match="nested JSON layout") as error:
        read(json.dumps(document))
    assert "_column" not in str(error.value)
