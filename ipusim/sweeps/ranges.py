"""Reads the values of `--vary`: a list, whose items may be ranges."""

import itertools
import math
import re
from collections.abc import Iterator
from decimal import Decimal

from ipusim.errors import Error
from ipusim.sweeps.grid import MAX_POINTS

# No inf or nan, which are values of half_overflow. The digits are bounded so that every number is finite.
_WHOLE = r"[+-]?\d{1,30}"
_NUMBER = rf"(?:{_WHOLE}(?:\.\d{{0,30}})?|[+-]?\.\d{{1,30}})(?:[eE][+-]?\d{{1,2}})?"
_RANGE = re.compile(rf"({_NUMBER}):({_NUMBER})(?::(x?)({_NUMBER}))?")
_FORMS = "write FIRST:LAST, FIRST:LAST:STEP or FIRST:LAST:xFACTOR, as in 1:64:x2"


def parse_values(text: str) -> list[object]:
    values: list[object] = []
    for item in map(str.strip, text.split(",")):
        if not item:
            raise Error(f"{text} has an empty value")
        values += _series(item) if re.match(rf"{_NUMBER}(:|\.\.)", item) else [_value(item)]
        if len(values) > MAX_POINTS:
            raise Error(f"{item} goes past the limit of {MAX_POINTS:,} points in a sweep")
    return values


def _value(text: str) -> object:
    if re.fullmatch(_NUMBER, text):
        return int(text) if re.fullmatch(_WHOLE, text) else float(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _series(text: str) -> list[object]:
    """Computed in decimal, so that 0.1:0.3:0.1 ends on 0.3."""
    if not (match := _RANGE.fullmatch(text)):
        raise Error(f"{text} is not a range; {_FORMS}")
    first, last, step = Decimal(match[1]), Decimal(match[2]), Decimal(match[4] or 1)
    is_geometric = bool(match[3])
    if is_geometric and min(first, last, step) <= 0:
        raise Error(f"the numbers in the geometric range {text} must be more than 0")
    rise = step - 1 if is_geometric else step
    if rise == 0 or rise * (last - first) < 0:
        raise Error(f"the range {text} never gets from {match[1]} to {match[2]}; {_FORMS}")

    def terms() -> Iterator[Decimal]:
        term = first
        while min(first, last) <= term <= max(first, last):
            yield term
            term = term * step if is_geometric else term + step

    found = list(itertools.islice(terms(), MAX_POINTS + 1))
    if len(found) > MAX_POINTS:
        raise Error(f"{text} goes past the limit of {MAX_POINTS:,} points in a sweep")
    has_whole_ends = all(re.fullmatch(_WHOLE, end) for end in (match[1], match[2]))
    if has_whole_ends and (is_geometric or step == math.floor(step)):
        return list(dict.fromkeys(map(round, found)))
    return [float(term) for term in found]
