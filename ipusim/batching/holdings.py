"""Which samples each value holds."""

from collections.abc import Iterator, Mapping

from ipusim.layout.strides import forwards, one_sample, rejoined
from ipusim.layout.views import Variable, View


class Holdings:
    """A variable holds the whole batch with a stride, or one sample, or none."""

    def __init__(self, samples: int, strides: Mapping[Variable, int]) -> None:
        self.samples, self.strides = samples, dict(strides)
        self.owners: dict[Variable, int] = {}

    def __contains__(self, source: object) -> bool:
        return source in self.strides or source in self.owners

    def stride(self, view: View) -> int | None:
        """None if the view does not hold the whole batch with one stride."""
        parts = list(self._parts(view))
        found = set.intersection(*(strides for _, strides in parts)) if parts and self.owner(view) is None else set()
        return max(filter(None, found), default=None)

    def owner(self, view: View) -> int | None:
        """The sample, if the view holds just one."""
        found = {owner for owner, _ in self._parts(view)}
        return found.pop() if len(found) == 1 else None

    def is_torn(self, view: View) -> bool:
        """Whether it holds samples in any other way."""
        return any(each in self for each in view.variables) and not self.stride(view) and self.owner(view) is None

    def _parts(self, view: View) -> Iterator[tuple[int | None, set[int | None]]]:
        """For each part with samples: the one that it holds, if it is one, and the strides that the view may have."""
        for source, steps in view.parts:
            if isinstance(source, Variable) and source in self.owners:
                yield self.owners[source], rejoined(steps, self.owners[source], self.samples)
            elif isinstance(source, Variable) and (stride := self.strides.get(source)):
                if picked := one_sample(steps, stride, self.samples):
                    yield picked[0], rejoined(picked[1], picked[0], self.samples)
                else:
                    yield None, {forwards(steps, stride, self.samples)}
