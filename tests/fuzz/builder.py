"""Grows a random ONNX graph node by node, and knows the value of each tensor in it."""

import itertools
import math
import random
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import onnx
from fuzz.oracles import F32, F64, ORACLES, NoAnswerError, Step, agree, make_model, value_info
from onnx import helper, numpy_helper

from ipusim.dtypes import is_float

FLOATS = [np.dtype(each) for each in ("float32", "float16", "float64", ml_dtypes.bfloat16)]
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]

_MAX_ELEMENTS = 6000
_SIZES = (1, 1, 2, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 11, 12, 13, 16, 31, 64, 67)


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    array: np.ndarray

    def __getattr__(self, name):
        return getattr(self.array, name)


def finite(*arrays):
    """Outside arithmetic and reductions, the specification seldom says what NaN and infinity do."""
    return all((np.abs(x.astype(F64)) < 1e9).all() for x in arrays if is_float(x.dtype))


def always(*_):
    return True


@dataclass(eq=False)
class Builder:
    """A subgraph's builder shares all but `steps` and `values` with its parent's."""

    random: random.Random
    opset: int
    #: The float types that may occur.
    floats: list
    #: Whether the graph runs with `precision="float16"`.
    is_half: bool = False
    steps: list = field(default_factory=list)
    #: Tensors that later nodes may read.
    values: list = field(default_factory=list)
    feeds: dict = field(default_factory=dict)
    constants: dict = field(default_factory=dict)
    #: The fed floats and weights that a gradient may be taken for.
    leaves: list = field(default_factory=list)
    #: Steps on which the two oracles differ. Each is checked by itself, against either.
    disputed: list = field(default_factory=list)
    known: dict = field(default_factory=dict)
    numbers: itertools.count = field(default_factory=itertools.count)

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def choose(self, *options):
        return self.random.choice(options)

    def between(self, low, high):
        return self.random.randint(low, high)

    def maybe(self, value, probability=0.5):
        return value if self.chance(probability) else None

    def flag(self):
        return self.choose(0, 1, None)

    def size(self):
        return 0 if self.chance(0.025) else self.choose(*_SIZES)

    def shape(self, rank, most=1500):
        while math.prod(shape := tuple(self.size() for _ in range(rank))) > most:
            pass
        return shape

    def axis(self, rank):
        if not rank:
            raise NoAnswerError
        return self.between(-rank if self.opset >= 11 else 0, rank - 1)

    def axes(self, rank, least=1):
        if rank < least:
            raise NoAnswerError
        chosen = self.random.sample(range(rank), self.between(least, rank))
        return [axis - rank * (self.opset >= 11 and self.chance(0.3)) for axis in chosen]

    def numpy(self):
        return np.random.default_rng(self.random.getrandbits(32))

    def storage(self, dtype):
        return FLOATS[1] if self.is_half and dtype == F32 else dtype

    def name(self):
        return f"v{next(self.numbers)}"

    def tensor(self, array, fed=0.3):
        """A new input or initializer."""
        array = np.asarray(array)
        value = Value(self.name(), array.astype(self.storage(array.dtype)).astype(array.dtype))
        (self.feeds if self.chance(fed) else self.constants)[value.name] = self.known[value.name] = value.array
        return value

    def data(self, shape, dtype, fed=0.5, *, positive=False, wild=0.0):
        """Random values: spread out or with many ties, and with the chance `wild` some at their type's extremes."""
        dtype, numpy = np.dtype(dtype), self.numpy()
        if math.prod(shape) > _MAX_ELEMENTS:
            raise NoAnswerError
        if is_float(dtype) and self.chance(0.85):
            array = numpy.standard_normal(shape) * self.choose(0.3, 1, 1, 1, 5)
        else:
            array = numpy.integers(0 if dtype.kind in "ub" else -4, 2 if dtype.kind == "b" else 7, shape)
        array = np.asarray(np.abs(array) + (0.25 if is_float(dtype) else 1) if positive else array).astype(dtype)
        if self.chance(wild) and dtype.kind != "b":
            limits = None if is_float(dtype) else np.iinfo(dtype)
            odd = [limits.min, limits.max] if limits else [np.nan, np.inf, -np.inf, 0.0, -0.0, 200.0, -200.0]
            array = np.where(numpy.random(shape) < 0.15, numpy.choice(np.array(odd, dtype), shape), array)
        value = self.tensor(array, fed)
        if is_float(dtype):
            self.leaves.append(value.name)
        return value

    def indices(self, shape, size, *, negative=True, dtype=None):
        if not size and math.prod(shape):
            raise NoAnswerError
        low = -size if negative and self.opset >= 11 else 0
        return self.tensor(self.numpy().integers(low, size or 1, shape).astype(dtype or self.choose("i4", "i8")), 0.6)

    def partner(self, shape, dtype, *, stretch=True, **keywords):
        """A tensor that broadcasts to a shape: one from earlier in the graph, or a new one."""

        def suits(x):
            fits = x.ndim <= len(shape) and all(a in (1, b) for a, b in zip(x.shape[::-1], shape[::-1], strict=False))
            return x.dtype == dtype and (fits if stretch else x.shape == tuple(shape))

        if (earlier := list(filter(suits, self.values))) and self.chance(0.4) and not keywords:
            return self.choose(*earlier)
        if stretch and self.chance(0.6):
            shape = [1 if self.chance(0.3) else size for size in shape[self.between(0, len(shape)) :]]
        return self.data(shape, dtype, **keywords or {"wild": 0.05})

    def factors(self, count, rank):
        """A random shape of so many elements."""
        if not count and rank:
            return self.random.sample([0, *self.shape(rank - 1, 50)], rank)
        shape, prime = [1] * rank, 2
        while count > 1:
            while count % prime:
                prime += 1
            shape[self.axis(rank)] *= prime
            count //= prime
        return shape

    def ranked(self, x, *ranks):
        """The tensor, reshaped if its rank is none of these."""
        if x.ndim in ranks:
            return x
        if not x.size:
            raise NoAnswerError
        return self.add("Reshape", x, shape=self.factors(x.size, self.choose(*ranks)), defined=always)

    def add(self, op_type, *inputs, outputs=1, defined=finite, **named):
        """Adds a node and returns its first output. Each keyword is an attribute or an input, as the opset has it."""
        return self.add_nodes([self.node(op_type, *inputs, outputs=outputs, **named)], defined)

    def node(self, op_type, *inputs, outputs=1, **named):
        if not onnx.defs.has(op_type, self.opset) or (schema := onnx.defs.get_schema(op_type, self.opset)).deprecated:
            raise NoAnswerError
        names, attributes = [getattr(x, "name", x) or "" for x in inputs], {}
        formals = [formal.name for formal in schema.inputs]
        for key, value in named.items():
            if value is not None and key in schema.attributes and not (isinstance(value, list) and not value):
                attributes[key] = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
            elif value is not None and key in formals:
                array = value if hasattr(value, "dtype") else np.array(value, np.int64)
                names += [""] * (formals.index(key) + 1 - len(names))
                names[formals.index(key)] = (value if isinstance(value, Value) else self.tensor(array, 0.1)).name
        while names and not names[-1]:
            names.pop()
        if not schema.min_input <= len(names) <= schema.max_input or outputs > schema.max_output:
            raise NoAnswerError
        if any(each.required and name not in attributes for name, each in schema.attributes.items()):
            raise NoAnswerError
        return helper.make_node(op_type, names, [self.name() for _ in range(outputs)], **attributes)

    def add_nodes(self, nodes, defined=finite):
        read = {name: self.known[name] for node in nodes for name in node.input if name in self.known}
        step = Step(nodes, self.opset, {name: (x.dtype, x.shape) for name, x in read.items()}, defined)
        try:
            types = step.output_types
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, KeyError):
            raise NoAnswerError from None
        answers = []
        for oracle in ORACLES:
            try:
                answers.append(step.evaluate(self.known, oracle)[0])
            except NoAnswerError:
                continue
        if not answers or any(x.size > _MAX_ELEMENTS for x in answers[-1]):
            raise NoAnswerError
        if self.is_half and any((np.abs(x[np.isfinite(x)]) > 6e4).any() for x in answers[-1] if is_float(x.dtype)):
            raise NoAnswerError  # Whether it overflows depends on what is fused, folded or kept in float32.
        if len(answers) == 2 and not all(map(_alike, *answers)):
            self.disputed.append(step)
        return self.append(step, answers[-1], types)

    def append(self, step, arrays, types):
        self.steps.append(step)
        with np.errstate(all="ignore"):
            made = [Value(n, x.astype(dtype)) for n, x, dtype in zip(step.outputs, arrays, types, strict=True)]
        self.known |= {value.name: value.array for value in made}
        self.values += made[::-1]
        return made[0]

    def model(self, outputs):
        nodes = [node for step in self.steps for node in step.nodes]
        graph = helper.make_graph(
            nodes,
            "random",
            [value_info(name, x.dtype, x.shape) for name, x in self.feeds.items()],
            [value_info(name, self.known[name].dtype) for name in outputs],
            [numpy_helper.from_array(x, name) for name, x in self.constants.items()],
        )
        return make_model(graph, self.opset)


def _alike(a, b):
    return a.shape == b.shape and agree(a, b, F32 if is_float(a.dtype) else a.dtype, slack=1e-4).all()
