"""The fewest chips that fit."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from ipusim.deployment import FEW_CHIPS, Deployment
from ipusim.search.search import Goal, Search
from ipusim.search.space import Point, Space, axis
from ipusim.search.trial import Trial

# The search gives up when doubling the chips does not shrink the fullest tile to this share.
_WORTHWHILE = 0.95
# Among many chips, it takes no smaller step than this.
_LEAST_GROWTH = 1.04


def fewest_chips(
    estimate: Callable[[Point], Trial], first: Trial, deployment: Deployment, known: Sequence[Trial] = ()
) -> Trial:
    """The trial with the fewest chips that fit or, once more chips stop helping, the one that comes nearest.

    Among many chips an estimate takes seconds, so the search then tries no fewer than `first` has.
    """
    counts, trials, nearest = list(_counts(first.point["ipus"], deployment)), [first], first

    def search(most: int, most_fill: float = math.inf) -> Search:
        space = Space(first.point, axis("ipus", [count for count in counts if count <= most]))
        return Search(space, Goal(lambda space, _: 1 / space.ipus, most_fill=most_fill), [*known, *trials])

    while not (last := trials[-1]).fits:
        if last.fill < _WORTHWHILE * nearest.fill:
            nearest = last
        more = search(2 * nearest.point["ipus"] + 1)
        if not (numbers := more.proposals()):
            return nearest
        trials.append(estimate(more.space.point(numbers[0])))
    chips = last.point["ipus"]
    return search(chips, math.inf if chips <= FEW_CHIPS else 1).run(estimate, FEW_CHIPS)[0]


def _counts(start: int, deployment: Deployment) -> Iterator[int]:
    few = range(deployment.least_chips, FEW_CHIPS) if start <= FEW_CHIPS else ()
    many = (math.ceil(max(start, FEW_CHIPS) * _LEAST_GROWTH**steps) for steps in itertools.count())
    yield from itertools.takewhile(lambda count: count < deployment.most_chips, itertools.chain(few, many))
    yield deployment.most_chips
