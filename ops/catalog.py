"""The list of operators that `ipusim ops` and the manual show, made from the registry and ONNX's schemas."""

from typing import Any, NamedTuple

import onnx

from ipusim.ops.registry import OLDEST_OPSET, OPERATORS, REFUSALS


class Entry(NamedTuple):
    name: str
    opsets: str
    #: How it runs, or why it does not.
    status: str


def catalog() -> list[Entry]:
    schemas: dict[str, list[Any]] = {}
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda schema: schema.since_version):
        if not schema.domain:
            schemas.setdefault(schema.name, []).append(schema)
    entries = [_standard(name, versions) for name, versions in schemas.items()]
    entries += [
        Entry(".".join(filter(None, (domain, name))), "any", "lowered")
        for domain, name in OPERATORS
        if domain or name not in schemas
    ]
    return sorted(entries)


def _standard(name: str, versions: list[Any]) -> Entry:
    operator, newest = OPERATORS.get(("", name)), versions[-1]
    first = max(versions[0].since_version, operator.since if operator and operator.since > OLDEST_OPSET else 1)
    opsets = f"{first} on"
    if operator:
        return Entry(name, opsets, operator.note or "lowered")
    if name not in REFUSALS and (newest.has_function or newest.has_context_dependent_function):
        return Entry(name, opsets, "ONNX's function body")
    return Entry(name, "", f"refused: {REFUSALS.get(name, 'not written yet')}")


def markdown() -> str:
    """The table in docs/operators.md."""
    groups: dict[str, list[str]] = {}
    for entry in catalog():
        groups.setdefault(entry.status, []).append(entry.name)
    rows = [f"| {status} | {', '.join(names)} |" for status, names in sorted(groups.items(), key=lambda g: -len(g[1]))]
    return "\n".join(["| How | Operators |", "|---|---|", *rows, ""])
