"""How people write numbers, gaps and names in the cells of a table."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

# These are gaps among numbers and dates. Among categories only an empty cell is one.
GAPS = frozenset(
    {
        "",
        "?",
        "-",
        "--",
        "–",
        "—",
        ".",
        "..",
        "na",
        "n/a",
        "n.a.",
        "<na>",
        "nan",
        "-nan",
        "nat",
        "null",
        "none",
    }
    | {"missing", "\\n", "#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
)
CURRENCY = r"(?:[A-Z]{0,2}[$€£¥₹₩₽]|(?:USD|EUR|GBP|CHF) )"
DRESSED = re.compile(
    rf"(?P<open>\()?(?P<sign>[-+]?) ?(?P<currency>{CURRENCY}?) ?(?P<late_sign>-?)"
    r"(?P<digits>[.,]?\d(?:[\d.,'’]| \d)*)(?P<exponent>[eE][-+]?\d+)?(?P<minus>-?)"
    r" ?(?P<unit>[^\d\s()+\-.,:;/][^\d\s()]{0,7}[23]?|)(?(open)\))"
)
GROUPED = {
    mark: re.compile(rf"(?:\d*|[1-9]\d{{0,2}}(?:[{group} '’]\d{{2,3}})*[{group} '’]\d{{3}})(?:[{mark}]\d*)?")
    for mark, group in (".,", ",.")
}
CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
LONGEST_NUMBER = 400


@dataclass(frozen=True)
class Spelling:
    """What is known of a table's conventions, for cells such as 1,234 and 01/02/2024. None is unknown."""

    decimal: str | None = "."
    day_first: bool | None = None


class Numbers(NamedTuple):
    values: np.ndarray  # NaN for gaps and strays
    strays: np.ndarray  # true for a cell that is neither a number nor a gap
    unit: str = ""


def tidy(cell: Any) -> str:
    """A cell as text, alike whichever kind of file or array it came from. A gap is empty."""
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell).replace("\0", "").strip()
    text = repr(float(cell)).removesuffix(".0") if isinstance(cell, float | np.floating) else str(cell)
    return "" if text in ("None", "nan", "NaT", "<NA>") else text


def printable(text: str, keep: str = "") -> str:
    """`text` with escapes for the control characters, which a terminal would obey, other than `keep`."""
    return CONTROLS.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


def fold(cell: Any, keep_case: bool = False) -> str:
    """What two spellings of one category have in common."""
    text = " ".join(unicodedata.normalize("NFKC", tidy(cell)).split())
    text = re.sub(r"^(-?\d+)\.0+$", r"\1", text)
    return text if keep_case else text.casefold()


def case_matters(texts: Iterable[str]) -> bool:
    """Whether short codes such as a and A are both in use. Longer words in two cases are one word."""
    codes = {text for text in texts if len(text) <= 2 and text.casefold() != "no"}
    return len({code.casefold() for code in codes}) < len(codes)


def name_key(name: str) -> str:
    """What two spellings of one column name have in common."""
    return re.sub(r"[\s_.\-]", "", fold(name))


def is_gap(text: str) -> bool:
    return text.strip().casefold() in GAPS


def match_number(text: str) -> re.Match[str] | None:
    """The parts of a number, with whatever sign, currency, grouping and unit it is dressed in."""
    if len(text) > LONGEST_NUMBER:
        return None
    match = DRESSED.fullmatch(unicodedata.normalize("NFKC", text).strip().replace("−", "-"))
    return match if match and possible_marks(match["digits"]) else None


def possible_marks(digits: str) -> str:
    """The decimal marks with which `digits` is a number: ".", ",", both or neither."""
    return "".join(mark for mark, pattern in GROUPED.items() if pattern.fullmatch(digits))


def evident_mark(matches: Iterable[re.Match[str]]) -> str | None:
    """The decimal mark of most numbers that can be read in only one way."""
    votes = Counter(possible_marks(match["digits"]) for match in matches)
    return None if votes["."] == votes[","] else max(".,", key=votes.__getitem__)


def read_numbers(cells: Sequence[Any], decimal: str | None) -> Numbers:
    """Read one column's distinct cells. `decimal` settles what the column itself leaves open."""
    values, strays = np.full(len(cells), np.nan), np.zeros(len(cells), bool)
    matches = {}
    for index, cell in enumerate(cells):
        if isinstance(cell, Number | np.bool_):
            values[index] = cell
        elif is_gap(text := tidy(cell)):
            continue
        elif match := match_number(text):
            matches[index] = match
        elif text.casefold().lstrip("+-") in ("inf", "infinity"):
            values[index] = float(text)
        else:
            strays[index] = True
    mark = evident_mark(matches.values()) or decimal
    units = Counter(filter(None, map(_unit, matches.values())))
    unit = max(units, key=units.__getitem__, default="")
    for index, match in matches.items():
        if mark is None and re.search("[.,]", match["digits"]):
            raise ValueError(
                f"{cells[index]!r} may have a decimal mark or a thousands separator; "
                "say which mark the decimals have, with --decimal . or --decimal ,"
            )
        if (mark or ".") in possible_marks(match["digits"]) and _unit(match) in ("", unit):
            values[index] = _value(match, mark or ".")
        else:
            strays[index] = True
    return Numbers(values, strays, unit)


def _unit(match: re.Match[str]) -> str:
    return match["currency"].strip() + match["unit"]


def _value(match: re.Match[str], mark: str) -> float:
    digits = re.sub(rf"[^\d{mark}]", "", match["digits"]).replace(",", ".")
    exponent = int((match["exponent"] or "e0")[1:]) - 2 * (match["unit"] == "%")
    negative = match["open"] or "-" in match["sign"] + match["late_sign"] + match["minus"]
    return math.copysign(float(f"{digits}e{exponent}"), -1 if negative else 1)
