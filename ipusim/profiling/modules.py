"""The tree of modules that the names of a model's nodes give."""

import re
from collections.abc import Sequence

from ipusim.profiling.breakdown import Cost, Total, totals_by

Path = tuple[str, ...]

# A number stays with the name before it, so `layers.0` and `layers/0` are each one level.
_SEPARATOR = re.compile(r"[/.](?!\d+(?:[/.]|$))")
_INDEX = re.compile(r"(?<=[/.])\d+(?=[/.]|$)")
_NUMBERED = re.compile(r"(?<=_)\d+$")
_MAX_DEPTH = 16


def path_of(node: str) -> Path:
    """The modules around a node from the outermost in, and then the node's own name."""
    return tuple(filter(None, _SEPARATOR.split(node.lstrip("/"), _MAX_DEPTH))) or (node,)


def merged(path: Path) -> Path:
    """With a star for the number of each repeated layer. A node's own `_1` only tells it from its neighbours."""
    *modules, last = (_INDEX.sub("*", name) for name in path)
    return (*(_NUMBERED.sub("*", name) for name in modules), last)


def module_totals(costs: Sequence[Cost]) -> dict[Path, Total]:
    """Each module with all that is inside it."""
    paths = {cost.operator.node: path_of(cost.operator.node) for cost in costs}
    modules = {prefix for path in paths.values() for prefix in _prefixes(path[:-1])}
    return totals_by(costs, lambda operator: filter(modules.__contains__, _prefixes(paths[operator.node])))


def costliest_modules(costs: Sequence[Cost], count: int) -> list[tuple[int, str, Total]]:
    """The depth, name and total of each, in the order of a tree, with repeated layers merged.

    A module that holds just one other makes one row with that.
    """
    paths = {cost.operator.node: _without_type(merged(path_of(cost.operator.node))) for cost in costs}
    totals = totals_by(costs, lambda operator: _prefixes(paths[operator.node]))
    wrappers = {path[:-1] for path in totals if path[1:] and totals[path[:-1]].operators == totals[path].operators}
    nodes = {path_of(node) for node in paths} - {path[:-1] for path in totals}
    groups = (path for path in totals if path not in wrappers and path not in nodes)
    ranked = sorted(groups, key=lambda path: (-totals[path].phases.total, len(path)))[:count]
    lineage = {path: [each for each in _prefixes(path) if each in ranked] for path in ranked}
    rows = []
    for path in sorted(ranked, key=lambda path: list(map(ranked.index, lineage[path]))):
        *parents, _ = lineage[path]
        rows.append((len(parents), "/".join(path[len(parents[-1]) if parents else 0 :]), totals[path]))
    return rows


def _without_type(path: Path) -> Path:
    """ONNX's exporters end a name in the node's type, such as `MatMul_1`, which is no module."""
    return path[:-1] if path[-1][:1].isupper() else path


def _prefixes(path: Path) -> list[Path]:
    return [path[:length] for length in range(1, len(path) + 1)]
