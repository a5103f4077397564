"""Prints an operator graph, for `--show-ops`."""

import dataclasses
from collections.abc import Iterator

from ipusim.ir.operators import Op, OperatorGraph, Ops
from ipusim.layout.views import Fill, Part, Variable, View

_PARTS_SHOWN = 3


def graph_lines(graph: OperatorGraph) -> Iterator[str]:
    for name, each in graph.inputs.items():
        yield f"input {_declared(each.variable)}  # {name}"
    for kind, variables in (("constant", graph.constants), ("state", graph.state)):
        yield from (f"{kind} {_declared(variable)}  # {variable.name}" for variable in variables)
    yield from _lines(graph.ops)
    for name, view in graph.outputs.items():
        yield f"output {_view(view)}  # {name}"


def _lines(ops: Ops) -> Iterator[str]:
    for op in ops:
        yield _line(op)
        for body in op.bodies:
            yield from (f"    {line}" for line in ("{", *_lines(body), "}"))


def _line(op: Op) -> str:
    outputs = (_declared(view.whole) if view.whole and not op.overwrites else _view(view) for view in op.outputs)
    results = ", ".join(outputs) + (" <- " if op.overwrites else " = ") if op.outputs else ""
    fields = dataclasses.fields(op.primitive)
    values = {each.name: getattr(op.primitive, each.name) for each in fields if each.repr}
    parameters = ", ".join(f"{name}={_parameter(value)}" for name, value in values.items())
    call = op.primitive.name + (f"<{parameters}>" if parameters else "")
    return f"{results}{call}({', '.join(map(_view, op.inputs))})  # {op.origin.name} ({op.origin.type})"


def _parameter(value: object) -> str:
    return f"[{', '.join(map(_parameter, value))}]" if isinstance(value, tuple | list) else str(value)


def _declared(variable: Variable) -> str:
    return f"%{variable.index}: {variable.storage}{list(variable.shape)}"


def _view(view: View) -> str:
    parts = [_part(part) for part in view.parts[:_PARTS_SHOWN]] + ["..."] * (len(view.parts) > _PARTS_SHOWN)
    text = parts[0] if len(parts) == 1 else f"join({', '.join(parts)})"
    return text if view.whole and view.whole.shape == view.shape else f"{text} as {list(view.shape)}"


def _part(part: Part) -> str:
    if isinstance(part.source, Fill):
        return f"fill({part.source.value})"
    return ".".join([f"%{part.source.index}", *(type(step).__name__.lower() for step in part.steps)])
