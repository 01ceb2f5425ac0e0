"""Dates and times in the cells of a table, as seconds since 1970. A time with no zone is taken as UTC."""

import re
from collections.abc import Sequence
from datetime import UTC, date, datetime, time
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gpunn.data.spelling import is_gap, tidy

MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DAY = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d{4}-(?:0[1-9]|1[0-2])"
    r"|(?P<first>[0-3]?\d)(?P<mark>[-/]|\.(?=\d\d?\.\d{4})|\.(?=\d\d\.))"
    r"(?P<second>0?[1-9]|[12]\d|3[01])(?P=mark)(?:\d{4}|\d\d)"
    rf"|(?:[a-z]{{3,9}},? )?(?:\d\d?[-/ ]?{MONTH}[-/ ,]*|{MONTH}[-/ ]\d\d?[-/ ,]+)(?:\d{{4}}|\d\d)"
    rf"|{MONTH}[- ]\d{{4}}"
)
CLOCK = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)? ?(?:[ap]m)? ?(?:z|utc|gmt|[-+]\d\d:?(?:\d\d)?)?"
MOMENT = re.compile(rf"(?P<day>{DAY})?(?:(?:^|[ T]|, )(?P<clock>{CLOCK}))?", re.IGNORECASE)
EPOCH = datetime(1970, 1, 1)


class Dates(NamedTuple):
    values: np.ndarray  # NaN for gaps and strays
    strays: np.ndarray  # true for a cell that is neither a date nor a gap
    day_first: bool | None = None


def match_date(text: str) -> re.Match[str] | None:
    return MOMENT.fullmatch(text) if text else None


def seconds_of(moment: date) -> float:
    if not isinstance(moment, datetime):
        moment = datetime.combine(moment, time())
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def read_dates(cells: Sequence[Any], day_first: bool | None) -> Dates:
    """Read one column's distinct cells. `day_first` settles what the column itself leaves open."""
    values, strays = np.full(len(cells), np.nan), np.zeros(len(cells), bool)
    matches = {}
    for index, cell in enumerate(cells):
        if is_gap(text := tidy(cell)):
            continue
        if match := match_date(text):
            matches[index] = match
        else:
            strays[index] = True
    if len(matches) > strays.sum():  # otherwise this is no column of dates, and its order is no question
        day_first = _order([match for match in matches.values() if match["first"]], day_first)
    for index, match in matches.items():
        try:
            values[index] = _day(match["day"], bool(day_first and match["first"])) + _clock(match["clock"])
        except (ValueError, OverflowError):
            strays[index] = True
    return Dates(values, strays, day_first)


def _order(matches: list[re.Match[str]], known: bool | None) -> bool | None:
    day_first = next((match for match in matches if int(match["first"]) > 12 or match["mark"] == "."), None)
    month_first = next((match for match in matches if int(match["second"]) > 12), None)
    if day_first and month_first and day_first["mark"] != ".":
        raise ValueError(
            f"{day_first[0]!r} has the day first and {month_first[0]!r} the month; write all dates one way"
        )
    if day_first or month_first:
        return not month_first
    unclear = next((match for match in matches if int(match["first"]) != int(match["second"])), None)
    if unclear and known is None:
        raise ValueError(
            f"{unclear[0]!r} may have the day or the month first; "
            "say which with --day-first or --month-first, or write dates as 2024-01-31"
        )
    return known


# Days and clock times repeat even where moments do not, and the general parser is slow.
@lru_cache(maxsize=1 << 16)
def _day(text: str | None, day_first: bool) -> float:
    if text is None:
        return 0.0
    try:
        return seconds_of(date.fromisoformat(text))
    except ValueError:
        from dateutil.parser import parse

        return seconds_of(parse(text, default=EPOCH, dayfirst=day_first))


@lru_cache(maxsize=1 << 17)
def _clock(text: str | None) -> float:
    if text is None:
        return 0.0
    try:
        return seconds_of(datetime.combine(EPOCH, time.fromisoformat(text)))
    except ValueError:
        from dateutil.parser import parse

        return seconds_of(parse(text.upper(), default=EPOCH))
