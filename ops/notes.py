"""Collects what a profile says about the liberties taken with a model: one note for each kind, however many nodes."""

_MAX_LISTED = 6
_MAX_CHARACTERS = 80


class Notes:
    def __init__(self) -> None:
        self._cases: dict[str, dict[str, None]] = {}

    def add(self, kind: str, case: str) -> None:
        """`kind` starts the note's sentence, and `case` joins the list that ends it."""
        shown = case if len(case) <= _MAX_CHARACTERS else case[: _MAX_CHARACTERS - 3] + "..."
        self._cases.setdefault(kind, {})[shown] = None

    def lines(self) -> tuple[str, ...]:
        return tuple(f"{kind}: {_listed(list(cases))}." for kind, cases in self._cases.items())


def _listed(cases: list[str]) -> str:
    rest = len(cases) - _MAX_LISTED
    return "; ".join(cases[:_MAX_LISTED]) + (f"; and {rest:,} more" if rest > 0 else "")
