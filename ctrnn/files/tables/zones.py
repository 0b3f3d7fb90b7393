"""Time zones in timestamps.

They are parsed here because pandas inverts the sign of `UTC+01:00`, and reads `CET` differently by version.
"""

import re
import zoneinfo
from collections.abc import Callable

import numpy as np
import pandas as pd

from ctrnn.files.tables.cells import ZONE, quote_cell

ZONE_DIRECTIVE = re.compile(r" ?(?:UTC|GMT)?%[zZ]")  # in a format for --dates
_CLOCK_AND_ZONE = re.compile(rf"(:\d\d(?:[.,]\d+)?(?: ?[AaPp][Mm])?)( ?(?:{ZONE}))(?= \d{{4}}$|$)")
_OFFSET = re.compile(r"([-+−])(\d\d?):?(\d\d)?\b")
_SECONDS_PER_HOUR = 3600
# Abbreviations are not unique (CST, IST), but only differences of time matter: so each daylight saving name
# is its standard name plus an hour. Names in DT, such as EDT and AEDT, follow from a rule.
_STANDARD_NAMES = {"BST": "GMT", "WEST": "WET", "CEST": "CET", "EEST": "EET", "MEST": "MET", "MESZ": "MEZ"}


def split_zone(timestamp: str) -> tuple[str, str]:
    """Return the timestamp without its time zone, and the zone as it was written (empty if there is none)."""
    match = _CLOCK_AND_ZONE.search(timestamp)
    return (timestamp[: match.start(2)] + timestamp[match.end(2) :], match[2]) if match else (timestamp, "")


def compute_offsets(zones: list[str], locate_row: Callable[[int], str]) -> np.ndarray:
    """Convert the zones from `split_zone` to offsets.

    Args:
        zones: The zone of each timestamp.
        locate_row: Formats a row's location for a message.

    Returns:
        The seconds by which each timestamp is ahead of a reference zone that is common to all.

    Raises:
        ValueError: If two zone names are not the standard and the daylight saving time of one zone.
    """
    parsed = {zone: _parse_zone(zone.strip()) for zone in dict.fromkeys(zones)}
    for zone, (reference, _) in parsed.items():
        if reference != parsed[zones[0]][0]:
            raise ValueError(
                f"{locate_row(zones.index(zone))}: the offset between the time zones "
                f"{quote_cell(zone.strip())} and "
                f"{quote_cell(zones[0].strip())} is unknown; write the zones as offsets, such as +01:00"
            )
    return np.array([parsed[zone][1] for zone in zones], np.float64)


def _parse_zone(zone: str) -> tuple[str, int]:
    """Return the name of a reference zone, and the seconds by which `zone` is ahead of it."""
    if offset := _OFFSET.search(zone):
        seconds = int(offset[2]) * _SECONDS_PER_HOUR + int(offset[3] or 0) * 60
        return "GMT", seconds if offset[1] == "+" else -seconds
    if zone in ("", "Z", "UTC"):
        return "GMT", 0
    standard = _STANDARD_NAMES.get(zone, re.sub("DT$", "ST", zone))
    return standard, _SECONDS_PER_HOUR * (standard != zone)


def convert_to_utc(datetimes: pd.DatetimeIndex, timezone: str) -> pd.DatetimeIndex:
    """Convert local times to UTC. The row order resolves the hour that repeats when daylight saving ends.

    Args:
        datetimes: Times without a zone, oldest or newest first.
        timezone: A name from the IANA database, such as Europe/Berlin.

    Returns:
        Times without a zone, with NaT for a local time that does not exist.

    Raises:
        ValueError: If `timezone` is unknown.
    """
    try:
        zone = zoneinfo.ZoneInfo(timezone)
    except (LookupError, ValueError, OSError):
        raise ValueError(f"--timezone must be a name such as Europe/Berlin; got {timezone!r}") from None
    direction = -1 if datetimes[-1] < datetimes[0] else 1
    datetimes = datetimes[::direction]
    daylight, standard = (
        datetimes.tz_localize(zone, np.full(len(datetimes), is_daylight), "NaT")
        .tz_convert(None)
        .to_numpy(copy=True)
        for is_daylight in (True, False)
    )
    for start, stop in np.flatnonzero(np.diff(daylight < standard, prepend=0, append=0)).reshape(-1, 2):
        steps = np.diff(daylight[start:stop])
        if steps.size and steps.min() <= np.timedelta64(0, "s"):
            switch = start + 1 + int(steps.argmin())
            daylight[switch:stop] = standard[switch:stop]
    return pd.DatetimeIndex(daylight[::direction])
