"""The time stamps of a forecast, in the format of the log."""

import contextlib
import re
import warnings
from typing import Any

import numpy as np

from discrete.cli.logs import Log

_SECONDS_PER_DAY = 86_400
_SECONDS_PER_MONTH = 365.25 * _SECONDS_PER_DAY / 12
_CLOCK_FORMATS = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f")
_CHECKED_ROWS = 1000  # the last stamps, which a format must parse
_DAYLIGHT_SAVING_SECONDS = 3600  # the largest difference between local clock time and elapsed time


def build_timestamps(log: Log, start: int, count: int) -> list[Any] | None:
    """Return the time stamps of consecutive samples: from the log if it has the row, or else extrapolated.

    Args:
        log: A log with time stamps.
        start: The index of the first sample on the log's grid. The sample before it must have a row.
        count: The number of samples, which may reach past the end of the log.

    Returns:
        The stamps, or None if some must be computed and their format is ambiguous.
    """
    assert log.time is not None
    cells, positions = log.table.get_cells(log.time), log.grid.positions
    is_logged = (positions >= start) & (positions < start + count) & (positions % 1 == 0)
    logged_stamps = {
        int(position) - start: cells[row]
        for position, row in zip(positions[is_logged], log.rows[is_logged], strict=True)
    }
    if len(logged_stamps) == count:
        return list(logged_stamps.values())
    reference = int(np.searchsorted(positions, start - 1, side="right"))
    rows = log.rows[:reference][-_CHECKED_ROWS:]
    if log.step is None or not rows.size:
        return None
    times, texts = log.table.times(log.time)[rows], [str(cells[row]) for row in rows]
    offsets = np.arange(1, count + 1)
    computed = _extrapolate_numbers(texts[-1], times[-1], log.step, offsets) or _extrapolate_dates(
        texts, times, log, log.step, offsets
    )
    return computed and [logged_stamps.get(index, stamp) for index, stamp in enumerate(computed)]


def _extrapolate_numbers(text: str, time: float, step: float, offsets: np.ndarray) -> list[Any] | None:
    with contextlib.suppress(ValueError):
        if float(text) == time:
            return [round(value, 6 - int(np.log10(step))) for value in (time + step * offsets).tolist()]
    return None


def _extrapolate_dates(
    texts: list[str], times: np.ndarray, log: Log, step: float, offsets: np.ndarray
) -> list[Any] | None:
    import pandas as pd

    from ctrnn.files.tables.zones import ZONE_DIRECTIVE, split_zone

    dates, timezone, zone = log.table.options.dates, log.table.options.timezone, ""
    if "%" not in (dates or "") or ZONE_DIRECTIVE.search(dates or ""):
        zone, texts = split_zone(texts[-1])[1], [split_zone(text)[0] for text in texts]
    candidates = set()
    for date_format in _guess_formats(texts[-1], dates and ZONE_DIRECTIVE.sub("", dates)):
        with contextlib.suppress(ValueError):  # the other stamps have a different format
            datetimes = pd.to_datetime(texts, format=date_format)
            gaps = np.diff(datetimes) / pd.Timedelta("1s")
            if "%d" in date_format and not np.allclose(gaps, np.diff(times), atol=_DAYLIGHT_SAVING_SECONDS):
                continue
            last, months = datetimes[-1], round(step / _SECONDS_PER_MONTH)
            is_month_end = bool(datetimes.is_month_end.all())
            if months and (is_month_end or datetimes.day.nunique() == 1):
                shifts = (
                    pd.offsets.MonthEnd(n) if is_month_end else pd.DateOffset(months=n)
                    for n in months * offsets
                )
                future_datetimes = pd.DatetimeIndex([last + shift for shift in shifts])
            else:
                if timezone and not zone and step < _SECONDS_PER_DAY / 2:
                    is_daylight = np.allclose(
                        gaps[-int(_DAYLIGHT_SAVING_SECONDS / step + 1) :], step, atol=step / 2
                    )
                    last = last.tz_localize(timezone, ambiguous=bool(is_daylight))
                elapsed = pd.to_timedelta(step * offsets, unit="s").round(
                    "us" if "%f" in date_format else "s"
                )
                future_datetimes = last + elapsed
            candidates.add(tuple(future_datetimes.strftime(date_format + zone)))
    return list(candidates.pop()) if len(candidates) == 1 else None


def _guess_formats(stamp: str, dates: str | None) -> set[str]:
    """Return the formats that a stamp may have, given the option --dates."""
    from pandas.tseries.api import guess_datetime_format

    if dates and "%" in dates:
        return {dates}
    if month := re.fullmatch(r"[^\W\d]+([- ])\d\d", stamp):
        return {f"%{'b' if month.start(1) == 3 else 'B'}{month[1]}%y"}
    if stamp[:4].isdecimal():
        day_first = [False]
    else:
        day_first = [dates == "day-first"] if dates else [True] if "." in stamp[:3] else [True, False]
    with warnings.catch_warnings(action="ignore"):  # pandas warns if a day above 12 overrides dayfirst
        formats = {guess_datetime_format(stamp, dayfirst=is_day_first) for is_day_first in day_first} - {None}
    return formats or set(_CLOCK_FORMATS)
