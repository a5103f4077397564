"""A configuration that was estimated."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ipusim.errors import Error
from ipusim.search.figures import Figures
from ipusim.search.space import BATCH, Point, parts_of


@dataclass(frozen=True, eq=False)
class Trial:
    """It has either figures or an error."""

    point: Point
    figures: Figures | None
    error: Error | None = None
    #: Whatever else the caller wants to keep.
    result: Any = None

    @property
    def fill(self) -> float:
        return self.figures.fill if self.figures else math.inf

    @property
    def fits(self) -> bool:
        return self.fill <= 1

    @property
    def part_batch(self) -> float:
        return float(self.point[BATCH] / parts_of(self.point))


def attempt(point: Point, estimate: Callable[[], Figures | None]) -> Trial:
    """A model may work at one batch size only, or refuse an option."""
    try:
        return Trial(point, estimate())
    except Error as error:
        return Trial(point, None, error.with_traceback(None))
