"""Plans as users see them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

#: Behind the name of an axis in a split, this counts the slices of that axis.
SLICES = "_slices"


@dataclass(frozen=True)
class Plan:
    """One way to run a matmul or a convolution."""

    #: The parts along each axis, as `splits=` takes them. With `AXIS_slices`, they are the parts of each slice.
    split: Mapping[str, int]
    cycles: int
    #: The most that a tile holds at once besides the operands and the result.
    temporary_bytes: int
    tiles: int
    #: Whether it keeps within the memory proportion, and within what is free at its step.
    fits: bool
    #: Whether it is the one that runs or, for a `planner`, the one that would.
    is_chosen: bool = False


class Listing:
    """As the option `planner`, it collects the plans of one node's products, and leaves the choice to `planner`."""

    def __init__(self, node: str, planner: Callable[[str, list[Plan]], Plan] | None) -> None:
        self.node, self.planner = node, planner
        #: By the name of each product that matches, for the first that has the name.
        self.plans: dict[str, list[Plan]] = {}

    def __call__(self, name: str, plans: list[Plan]) -> Plan:
        """So that it passes for a planner."""
        return plans[0]
