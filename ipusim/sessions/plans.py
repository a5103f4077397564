"""Lists the plans of one product."""

from collections.abc import Iterable, Mapping
from typing import Unpack

from numpy.typing import ArrayLike

from ipusim.eager.graph import Graph
from ipusim.errors import Error
from ipusim.options import Options, given_options
from ipusim.planning.plans import Listing, Plan
from ipusim.sessions.session import Session
from ipusim.sessions.sources import ModelLike
from ipusim.support.progress import Progress, silent


def plans(
    model: ModelLike,
    node: str,
    inputs: Mapping[str, ArrayLike] | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    gradients: Iterable[str] = (),
    progress: Progress = silent,
    **options: Unpack[Options],
) -> list[Plan]:
    """Ways to split a node's matmul or convolution over the tiles, quickest first. One of them `is_chosen`."""
    if isinstance(model, Graph):
        raise Error("a tile graph is planned as it is built; to list its plans, pass the function that builds it")
    if not isinstance(node, str):
        raise Error(f"node must be the name of a node, not {node!r:.80}")
    if options.get("ipus") == "auto":
        chosen = Session(model, dims=dims, gradients=gradients, progress=progress, **options).estimate(inputs)
        options["ipus"] = chosen.chip.shown_ipus
    listing = Listing(node, given_options(options).get("planner"))
    options["planner"] = listing
    Session(model, dims=dims, gradients=gradients, progress=progress, **options).estimate(inputs)
    if len(listing.plans) > 1:
        raise Error(f"{node!r} matches {len(listing.plans):,} products, such as {', '.join([*listing.plans][:3])}")
    (found,) = listing.plans.values()
    return sorted(found, key=lambda plan: plan.cycles)
