"""Recipes for If, Loop and Scan, and what the specification says that they do with their random bodies."""

from dataclasses import dataclass, replace

import numpy as np
from fuzz.builder import Value
from fuzz.judge import Judge
from fuzz.oracles import value_info
from fuzz.recipes import grow, recipe, require
from onnx import helper


@dataclass(eq=False)
class Body:
    steps: list
    inputs: list
    outputs: list

    def proto(self):
        infos = ([value_info(x.name, x.dtype, x.shape) for x in each] for each in (self.inputs, self.outputs))
        return helper.make_graph([node for step in self.steps for node in step.nodes], "body", *infos)

    def __call__(self, judge, values, *inputs):
        values = values | {formal.name: np.asarray(x) for formal, x in zip(self.inputs, inputs, strict=True)}
        values = judge.run(self.steps, values)
        return [values[x.name] for x in self.outputs]


@dataclass(eq=False)
class Control:
    """`run` takes a judge and the values so far, and has the judge run the bodies."""

    nodes: list
    output_types: list
    run: object

    @property
    def type(self):
        return self.nodes[0].op_type

    @property
    def outputs(self):
        return list(self.nodes[0].output)


def _inner(g, *samples):
    """A builder for a body, and its inputs. The last of them is what its first operator reads."""
    inputs = [Value(g.name(), np.asarray(sample)) for sample in samples]
    g.known |= {x.name: x.array for x in inputs}
    return replace(g, steps=[], values=[*g.values, *inputs[-1:]], disputed=[]), inputs


def _result_like(inner, x):
    """Grows a body, and returns a tensor of it that is like `x`."""
    known = len(inner.values)
    grow(inner, inner.between(1, 2))
    alike = [y for y in inner.values[known:] if (y.shape, y.dtype) == (x.shape, x.dtype)]
    require(alike and not inner.disputed)
    return alike[-1]


def _append(g, node, types, run):
    require(g.opset >= 16 or types[0].name != "bfloat16")
    g.append(Control([node], types, run), run(Judge(g.storage), g.known), types)


@recipe("If", 5)
def _if(g, op, x):
    condition, bodies = g.tensor(np.array(g.chance()), 0.8), []
    for _ in range(2):
        inner, _ = _inner(g)
        inner.values.append(x)
        bodies.append(Body(inner.steps, [], [_result_like(inner, x)]))
    node = g.node(op, condition, then_branch=bodies[0].proto(), else_branch=bodies[1].proto())
    _append(g, node, [x.dtype], lambda judge, values: bodies[not values[condition.name]](judge, values))


@recipe("Loop", 4)
def _loop(g, op, x):
    inner, (trip, _, state) = _inner(g, np.int64(0), True, x.array)
    result, stacks, last = _result_like(inner, state), g.chance(0.3), g.tensor(np.int64(g.between(0, 5)), 0)
    again = inner.add("Less", trip, last)
    yields = [inner.add("Identity", state)] if stacks else []
    body = Body(inner.steps, [trip, _, state], [again, result, *yields])
    limit, condition = (
        g.tensor(np.int64(g.between(stacks, 6)), 0.3),
        g.maybe(g.tensor(np.array(stacks or g.chance(0.9)))),
    )

    def run(judge, values):
        carried, goes_on, rows = values[x.name], condition is None or values[condition.name], []
        while len(rows) < values[limit.name] and (goes_on or condition is None):
            goes_on, carried, *row = body(judge, values, len(rows), True, carried)
            rows.append(row)
        return [carried, *map(np.stack, zip(*rows, strict=True))]

    _append(g, g.node(op, limit, condition, x, outputs=1 + stacks, body=body.proto()), [x.dtype] * (1 + stacks), run)


@recipe("Scan", 4)
def _scan(g, op, x):
    axis, backwards, out_axis = g.axis(x.ndim), g.between(0, 1), g.axis(x.ndim)
    require(g.opset >= 9 and 0 < x.shape[axis] <= 4)
    first = g.data(x.array.take(0, axis).shape, x.dtype)
    inner, inputs = _inner(g, first.array, x.array.take(0, axis))
    total = inner.add("Add", *inputs)
    body = Body(inner.steps, inputs, [total, _result_like(inner, total)])

    def run(judge, values):
        carried, rows = values[first.name], []
        for item in np.moveaxis(values[x.name], axis, 0)[:: 1 - 2 * backwards]:
            carried, row = body(judge, values, carried, item)
            rows.append(row)
        return [carried, np.stack(rows, out_axis)]

    named = {"scan_input_axes": [axis], "scan_input_directions": [backwards], "scan_output_axes": [out_axis]}
    _append(g, g.node(op, first, x, outputs=2, body=body.proto(), num_scan_inputs=1, **named), [x.dtype] * 2, run)
