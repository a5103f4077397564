"""How a tile rounds a result to float16."""

from dataclasses import dataclass

from ipusim.errors import Error


@dataclass(frozen=True)
class Rounding:
    """A result beyond float16's range becomes `overflow`: "inf", "clip" (the largest finite value) or "nan"."""

    overflow: str = "inf"
    is_stochastic: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        if self.overflow not in ("inf", "clip", "nan"):
            raise Error(f"half_overflow must be inf, clip or nan, not {self.overflow!r}")
