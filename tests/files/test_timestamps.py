import datetime
import zoneinfo

import pandas as pd
import pytest

from ctrnn.files.options import TableOptions
from ctrnn.files.tables import read_table

START = datetime.datetime(2024, 1, 31, 23, 0)
DATETIMES = [START + datetime.timedelta(minutes=30 * step) for step in range(4)]


def read_times(directory, timestamps, separator=";", **options):
    path = directory / "log.csv"
    path.write_text(
        f"time{separator}y\n" + "".join(f"{timestamp}{separator}1.5\n" for timestamp in timestamps)
    )
    return read_table(path, TableOptions(**options)).times("Time").tolist()


@pytest.mark.parametrize("separator", [";", "   "])
@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S.%fZ",
        "%Y-%m-%d %H:%M:%S,%f",
        "%Y/%m/%d %H:%M",
        "%d.%m.%Y %H:%M",
        "%d/%m/%y %H:%M:%S",
        "%m/%d/%Y %I:%M:%S %p",
        "%d-%b-%Y %H:%M:%S",
        "%B %d, %Y %H:%M",
    ],
)
def test_date_formats_are_parsed(tmp_path, date_format, separator):
    timestamps = [value.strftime(date_format) for value in DATETIMES]
    assert read_times(tmp_path, timestamps, separator) == [0, 1800, 3600, 5400]


@pytest.mark.parametrize(
    ("timestamps", "expected"),
    [
        (["2,5", "3", "3,5"], [2.5, 3, 3.5]),
        (["9:59:59.5", "10:00:00"], [0, 0.5]),
        (["9:30", "10:00"], [0, 1800]),
        (["59:58.5", "59:59.0"], [0, 0.5]),
        (["23:59:30", "00:00:00", "12:00:00", "00:00:00"], [0, 30, 43_230, 86_430]),
        (["11:59 PM", "12:01 AM"], [0, 120]),
        (["59:59.5", "00:00.5"], [0, 1]),
        (["10:00", "09:00"], [0, -3600]),
        (["20240131", "20240201"], [0, 86_400]),
        (["0 days 23:00:00", "1 days 00:00:00"], [0, 3600]),
        (["2024-03-31T01:30+01:00", "2024-03-31T03:00+02:00"], [0, 1800]),
        (["01/02/2024 10:00", "01/02/2024 10:01"], [0, 60]),
        (["00:00:30", "00:00:00", "23:59:30"], [0, -30, -60]),
        (["2024-01-31 23:00", "2024-01-31 24:00", "2024-02-01 01:00"], [0, 3600, 7200]),
        (["2016-12-31T23:59:59Z", "2016-12-31T23:59:60Z"], [0, 1]),
        (["Nov-23", "Dec-23", "Jan-24", "Feb-24", "Mar-24"], [86_400 * day for day in (0, 30, 61, 92, 121)]),
        (["Dec-99", "Jan-00"], [0, 31 * 86_400]),
        (["Dec-68", "Jan-69"], [0, 31 * 86_400]),
        (["Sun Mar 31 01:30:00 CET 2024", "Sun Mar 31 03:00:00 CEST 2024"], [0, 1800]),
        (["10:00 5 OCT 2024", "10:01 5 OCT 2024"], [0, 60]),
    ],
)
def test_clock_times_and_durations_are_parsed(tmp_path, timestamps, expected):
    assert read_times(tmp_path, timestamps) == expected


@pytest.mark.parametrize("index", [DATETIMES, [0.0, 1800.0, 3600.0, 5400.0]])
def test_unnamed_index_of_times_is_column_1(tmp_path, index):
    pd.DataFrame({"y": [5, 6, 7, 8]}, index).to_csv(tmp_path / "log.csv")
    table = read_table(tmp_path / "log.csv")
    assert table.resolve_names("1,2") == ["index", "y"]
    assert table.times("index").tolist() == [0, 1800, 3600, 5400]
    assert table.numbers().shape == (4, 1)


def test_ambiguous_day_and_month_require_an_option(tmp_path):
    timestamps, day = ["01/01/2024", "02/01/2024"], 86_400
    with pytest.raises(ValueError, match=r"line 3.*--dates day-first"):
        read_times(tmp_path, timestamps)
    assert read_times(tmp_path, timestamps, dates="day-first") == [0, day]
    assert read_times(tmp_path, timestamps, dates="month-first") == [0, 31 * day]
    assert read_times(tmp_path, ["20240131", "20240201"], dates="%Y%m%d") == [0, day]
    assert read_times(tmp_path, ["310124", "010224"], dates="%d%m%y") == [0, day]


@pytest.mark.parametrize(
    "timestamps", [["2024-01-01", "now"], ["2024-01-01", ""], ["13/01/2024", "01/13/2024"]]
)
def test_error_names_an_invalid_timestamp(tmp_path, timestamps):
    with pytest.raises(ValueError, match=r"line 3, column 'time'.*not a timestamp"):
        read_times(tmp_path, timestamps)


def list_local_times(zone_name, start):
    """Return half-hourly times across a change of daylight saving time, from the standard library."""
    first = datetime.datetime.fromisoformat(f"{start}T00:00Z")
    zone = zoneinfo.ZoneInfo(zone_name)
    return [(first + datetime.timedelta(minutes=30 * step)).astimezone(zone) for step in range(-20, 20)]


HALF_HOURS = [1800 * step for step in range(40)]
ZONE_FORMATS = {
    "name": lambda value: value.strftime(" %Z"),
    "offset": lambda value: value.strftime("%z"),
    "UTC and offset": lambda value: f" UTC{value.isoformat()[-6:]}",
    "GMT and hours": lambda value: f" GMT{int(value.strftime('%z')[:3]):+d}",
    "offset and name": lambda value: value.strftime(" %z %Z"),
}


@pytest.mark.parametrize("date_format", ZONE_FORMATS)
@pytest.mark.parametrize(
    ("zone_name", "start"),
    [("Europe/Berlin", "2024-03-31"), ("Europe/London", "2024-10-27"), ("America/Chicago", "2024-11-03")],
)
def test_zones_give_the_elapsed_time(tmp_path, zone_name, start, date_format):
    datetimes = list_local_times(zone_name, start)
    timestamps = [value.strftime("%Y-%m-%d %H:%M") + ZONE_FORMATS[date_format](value) for value in datetimes]
    assert read_times(tmp_path, timestamps) == HALF_HOURS
    assert read_times(tmp_path, timestamps, dates="%Y-%m-%d %H:%M %Z") == HALF_HOURS


@pytest.mark.parametrize("start", ["2024-03-31", "2024-10-27"])
def test_timezone_option_resolves_local_timestamps(tmp_path, start):
    timestamps = [value.strftime("%d.%m.%Y %H:%M") for value in list_local_times("Europe/Berlin", start)]
    assert read_times(tmp_path, timestamps, timezone="Europe/Berlin") == HALF_HOURS
    assert read_times(tmp_path, timestamps[::2], timezone="Europe/Berlin") == HALF_HOURS[::2]
    assert read_times(tmp_path, timestamps[::-1], timezone="Europe/Berlin") == [-time for time in HALF_HOURS]
    with pytest.raises(ValueError, match="--timezone must be"):
        read_times(tmp_path, timestamps, timezone="Berlin")


def test_format_may_name_a_zone_by_its_city(tmp_path):
    timestamps = ["2024-03-31 01:30 Europe/Berlin", "2024-03-31 03:00 Europe/Berlin"]
    assert read_times(tmp_path, timestamps, dates="%Y-%m-%d %H:%M %Z") == [0, 1800]


def test_unrelated_zone_names_are_rejected(tmp_path):
    with pytest.raises(ValueError, match=r"line 3.*'IST' and 'CST'"):
        read_times(tmp_path, ["2024-01-01 10:00 CST", "2024-01-01 11:00 IST"])


def test_month_with_day_or_year_needs_a_format(tmp_path):
    with pytest.raises(ValueError, match=r"line 3.*'%b-%y' or --dates '%b-%d'"):
        read_times(tmp_path, ["Nov-23", "Nov-24"])
    assert read_times(tmp_path, ["Nov-23", "Nov-24"], dates="%b-%y") == [0, 366 * 86_400]
    assert read_times(tmp_path, ["Nov-23", "Nov-24"], dates="%b-%d") == [0, 86_400]
