"""Parsing dates and clock times as seconds from the first timestamp."""

import itertools
import re
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd

from ctrnn.files.options import TableOptions
from ctrnn.files.tables import zones
from ctrnn.files.tables.cells import MONTH, TIME, quote_cell

_SECONDS_PER_HOUR, _SECONDS_PER_DAY = 3600, 86_400
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)(?!\d),?(.*)")
_MONTH_YEAR = re.compile(rf"({MONTH})([- ])(\d\d)", re.I)
_DURATION = re.compile(r"(\d+ days?,? )?\d+:\d\d(:\d\d)?(\.\d+)?")
_DECIMAL_COMMA = re.compile(r"(?<=:\d\d),(?=\d)")
_EXCEL_DAYS = re.compile(r"^1900-01-(\d\d) ")  # how a workbook holds a clock time past 24:00
# Valid clock times that pandas rejects: the pattern, its replacement, and the seconds that this subtracts.
_OVERFLOWS = [
    (re.compile(r"24(?<=\d[ T]24)(?=:00(?::00(?:\.0+)?)?$)"), "00", _SECONDS_PER_DAY),
    (re.compile(r":59:60"), ":59:59", 1),
]


def parse_elapsed_seconds(
    timestamps: list[str], options: TableOptions, locate_row: Callable[[int], str]
) -> np.ndarray:
    """Parse a column of timestamps.

    Args:
        timestamps: The text of each cell.
        options: Its `dates` and `timezone` apply.
        locate_row: Formats a row's location for a message.

    Returns:
        The seconds from the first timestamp to each one.

    Raises:
        ValueError: If a timestamp cannot be parsed or is ambiguous.
    """
    date_format = options.dates if options.dates and "%" in options.dates else None
    local_timestamps, offsets, timezone = list(timestamps), np.zeros(len(timestamps)), options.timezone
    has_zones = any(zones.split_zone(timestamp)[1] for timestamp in (timestamps[0], timestamps[-1]))
    if has_zones and (date_format is None or zones.ZONE_DIRECTIVE.search(date_format)):
        local_timestamps, zone_names = (
            list(part) for part in zip(*map(zones.split_zone, timestamps), strict=True)
        )
        offsets, timezone = zones.compute_offsets(zone_names, locate_row), None
        date_format = date_format and zones.ZONE_DIRECTIVE.sub("", date_format)
    for pattern, replacement, seconds in _OVERFLOWS:
        for row in [row for row, match in enumerate(map(pattern.search, local_timestamps)) if match]:
            local_timestamps[row] = pattern.sub(replacement, local_timestamps[row])
            offsets[row] -= seconds

    if date_format:
        candidates = [
            pd.to_datetime(local_timestamps, format=date_format, errors="coerce", utc=True).tz_convert(None)
        ]
    else:
        candidates = _parse_without_format(local_timestamps, options.dates, locate_row)
    if timezone and isinstance(candidates[0], pd.DatetimeIndex):
        candidates = [zones.convert_to_utc(datetimes, timezone) for datetimes in candidates]
    complete = [
        np.asarray((datetimes - datetimes[0]) / pd.Timedelta(seconds=1), np.float64) - (offsets - offsets[0])
        for datetimes in candidates
        if not datetimes.hasnans
    ]
    if not complete:
        row = max(int(datetimes.isna().argmax()) for datetimes in candidates)
        raise ValueError(
            f"{locate_row(row)}: {quote_cell(timestamps[row])} is not a timestamp like the others"
            + (f", or does not exist in {timezone}; " if timezone else "; ")
            + "pass the format explicitly, such as --dates '%d.%m.%Y %H:%M'"
        )
    if (differences := np.flatnonzero(complete[0] != complete[-1])).size:
        raise ValueError(
            f"{locate_row(differences[0])}: the date {quote_cell(timestamps[differences[0]])} is ambiguous; "
            "use --dates day-first or --dates month-first"
        )
    return (
        _unwrap_clock(complete[0], timestamps[0]) if re.fullmatch(TIME, timestamps[0], re.I) else complete[0]
    )


def _parse_without_format(
    timestamps: list[str], order: str | None, locate_row: Callable[[int], str]
) -> list[pd.Index]:
    """Return the timestamps as dates or durations, once for each possible order of day and month."""
    timestamps = [_DECIMAL_COMMA.sub(".", timestamp) for timestamp in timestamps]
    if _DURATION.fullmatch(timestamps[0]):
        return [pd.to_timedelta(list(map(_normalize_duration, timestamps)), errors="coerce")]
    if _MONTH_YEAR.fullmatch(timestamps[0]):
        return [_parse_dates(_normalize_months(timestamps, locate_row))]
    return [_parse_dates(formatted) for formatted in _move_year_first(timestamps, order)]


def _unwrap_clock(seconds: np.ndarray, first_timestamp: str) -> np.ndarray:
    """Unwrap a clock. A backward step of at least half a period crosses midnight (for 59:59.5, the hour)."""
    period = (
        _SECONDS_PER_HOUR if first_timestamp.count(":") == 1 and "." in first_timestamp else _SECONDS_PER_DAY
    )
    steps = np.diff(seconds, prepend=0)
    is_newest_first = np.count_nonzero(steps % period > period / 2) > np.count_nonzero(steps) / 2
    direction = -1 if is_newest_first else 1
    wrap_counts = np.cumsum(direction * steps <= -period / 2)
    return seconds + direction * period * wrap_counts if np.ptp(seconds) < period else seconds


def _normalize_duration(clock: str) -> str:
    """Convert to h:mm:ss. As in spreadsheets, 10:30 is hours and minutes, and 10:30.5 minutes and seconds."""
    if clock.count(":") != 1:
        return _EXCEL_DAYS.sub(r"\1 days ", clock)
    return f"0:{clock}" if "." in clock else f"{clock}:00"


def _expand_year(year: str) -> str:
    return year if len(year) > 2 else ("19" if year >= "69" else "20") + year


def _normalize_months(timestamps: list[str], locate_row: Callable[[int], str]) -> list[str]:
    """Expand Nov-23 to 1 Nov 2023. Next to Nov-24 the number may also be a day, which is an error."""
    matches = [_MONTH_YEAR.fullmatch(timestamp) for timestamp in timestamps]
    for row, (previous, match) in enumerate(itertools.pairwise(matches), start=1):
        if previous and match and previous[1] == match[1] and previous[3] != match[3]:
            raise ValueError(
                f"{locate_row(row)}: the number in {quote_cell(match[0])} may be a year or a day; "
                f"use --dates '%b{match[2]}%y' or --dates '%b{match[2]}%d'"
            )
    years = [int(_expand_year(match[3])) if match else 0 for match in matches]
    # Dec-68 is followed by Jan-69 in the same century, wherever the convention starts it.
    years = list(map(int, np.unwrap(years, period=100))) if all(matches) else years
    return [f"1 {match[1]} {year}" if match else "" for match, year in zip(matches, years, strict=True)]


def _move_year_first(timestamps: list[str], order: str | None) -> list[list[str]]:
    """Reformat the dates as ISO for each possible order, so that the parser cannot vary the order by row."""
    matches = [_YEAR_LAST.fullmatch(timestamp) for timestamp in timestamps]
    if (first := next(filter(None, matches), None)) is None:
        return [timestamps]

    def reformat_date(match: re.Match[str], order: str) -> str:
        day, _, month, year, remainder = match.groups()
        if order == "month-first":
            day, month = month, day
        return f"{_expand_year(year)}-{month:0>2}-{day:0>2}{remainder}" if int(month) <= 12 else ""

    # No country writes the month first with dots.
    orders = [order] if order else ["day-first"] if first[2] == "." else ["day-first", "month-first"]
    return [
        [
            reformat_date(match, order) if match else timestamp
            for timestamp, match in zip(timestamps, matches, strict=True)
        ]
        for order in orders
    ]


def _parse_dates(timestamps: list[str]) -> pd.DatetimeIndex:
    # pandas would parse "now" or "May" as a date.
    timestamps = [
        timestamp if re.search(r"\d[-/.: ]\w|\d{8}|\w \d{4}|\w-\d\d", timestamp) else ""
        for timestamp in timestamps
    ]
    datetimes = pd.to_datetime(timestamps, format="ISO8601", errors="coerce", utc=True)
    if datetimes.isna()[0]:
        with warnings.catch_warnings(action="ignore"):  # about names of time zones
            datetimes = pd.to_datetime(timestamps, format="mixed", errors="coerce", utc=True)
    return datetimes.tz_convert(None)
