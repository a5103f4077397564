"""A detector with YOLO's outline and random weights: three scales of boxes, then NonMaxSuppression."""

import itertools

import numpy as np
from onnx import helper

from support.nodes import model_of


def detector(pixels, classes, most, threshold, seed=0):
    """The model and its feeds. At 640 pixels it has 8,400 boxes."""
    random, nodes, constants, numbers = np.random.default_rng(seed), [], {}, itertools.count()

    def add(op_type, *inputs, name=None, **attributes):
        name = name or f"{op_type}_{next(numbers)}"
        names = [x if isinstance(x, str) else f"{name}.{at}" for at, x in enumerate(inputs)]
        constants.update({n: x for n, x in zip(names, inputs, strict=True) if not isinstance(x, str)})
        nodes.append(helper.make_node(op_type, names, [name], name, **attributes))
        return name

    def conv(x, before, after, size, stride=1):
        weights = random.standard_normal((after, before, size, size), np.float32) * (3 / before) ** 0.5 / size
        return add("Conv", x, weights, strides=[stride] * 2, pads=[size // 2] * 4)

    x, heads, centres, strides = "image", [], [], []
    for level, (before, after) in enumerate(itertools.pairwise((3, 16, 32, 64, 96, 128)), 1):
        x = conv(x, before, after, 3, 2)
        x = add("Mul", x, add("Sigmoid", x))
        if level >= 3:
            heads.append(add("Reshape", conv(x, after, 4 + classes, 1), [1, 4 + classes, -1]))
            side = pixels >> level
            centres.append(np.indices((side, side), np.float32).reshape(2, -1) + 0.5)
            strides.append(np.full(side * side, 1 << level, np.float32))
    head = add("Sigmoid", add("Concat", *heads, axis=2))
    offsets, sizes, scores = (add("Slice", head, [a], [b], [1]) for a, b in itertools.pairwise((0, 2, 4, 4 + classes)))
    cells = add("Concat", add("Add", offsets, np.concatenate(centres, 1)), add("Mul", sizes, np.float32(12)), axis=1)
    boxes = add("Transpose", add("Mul", cells, np.concatenate(strides)), perm=[0, 2, 1])
    limits = [most], np.float32([0.45]), np.float32([threshold])
    kept = add("NonMaxSuppression", boxes, scores, *limits, center_point_box=1, name="kept")
    add("Gather", boxes, add("Gather", kept, 2, axis=1), axis=1, name="boxes")
    add("GatherND", scores, kept, name="scores")
    feeds = {"image": random.standard_normal((1, 3, pixels, pixels), np.float32)}
    return model_of(nodes, feeds, ["kept", "boxes", "scores"], constants), feeds
