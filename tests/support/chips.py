"""Small models with a batch, and a check of the machine's rules across chips."""

from collections import Counter

import numpy as np
import onnx
from onnx import numpy_helper

import ipusim
from ipusim.dtypes import bytes_of
from ipusim.runtime.engine import Engine
from support.router import check_rates
from support.running import CountingBackend, assert_same_bits


def text_model(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def residual_network(layers=6, width=16, classes=5):
    """Every layer reads the mask, and every second has a skip connection."""
    random, lines, weights = np.random.default_rng(0), ["h0 = Tanh(x)"], {}
    for n in range(layers):
        weights[f"w{n}"] = random.standard_normal((width, width), np.float32) / np.float32(width**0.5)
        lines += [f"p{n} = MatMul(h{n}, w{n})", f"t{n} = Tanh(p{n})", f"m{n} = Mul(t{n}, mask)"]
        lines.append(f"h{n + 1} = Add(m{n}, h{n - 1})" if n % 2 else f"h{n + 1} = Sigmoid(m{n})")
    weights["head"] = random.standard_normal((width, classes), np.float32)
    signature = f"g (float[batch, {width}] x, float[{width}] mask) => (float[batch, {classes}] y)"
    return text_model(f"{signature} {{ {' '.join(lines)} y = MatMul(h{layers}, head) }}", **weights)


def feeds_for(batch, width=16, seed=1):
    random = np.random.default_rng(seed)
    return {"x": random.standard_normal((batch, width), np.float32), "mask": random.random(width, np.float32)}


class WeighingBackend(CountingBackend):
    """Also notes the most that each group ever holds of what the tiles have computed or keep."""

    def run(self, inputs, progress):
        self.peak_bytes = np.zeros(self.groups, np.int64)
        self._host = {*self._schedule.inputs.values()}
        self._host |= {variable for variable in self._schedule.resident if variable.is_offchip}
        self._host |= {variable for view in self._schedule.outputs.values() for variable in view.variables}
        return super().run(inputs, progress)

    def superstep(self, step):
        super().superstep(step)
        held = [
            sum(bytes_of(array.size, array.dtype) for v, array in group._memory.items() if v not in self._host)
            for group in self._groups
        ]
        self.peak_bytes = np.maximum(self.peak_bytes, held)


def check_rules(session, feeds, outputs=None):
    """With each tile in a group of its own: the same bits, the profile's traffic, and no more than its memory.

    Without `outputs` to compare with, `feeds` are those of the program itself, as for a training step.
    """
    compiled = session._sizer.compile({name: value for name, value in feeds.items() if name in session.inputs})
    schedule, profile = compiled.schedule, compiled.profile
    backend = WeighingBackend(schedule.target.tiles)
    engine = Engine(schedule, compiled.loaders({}), backend)
    found = engine.run(compiled.schedule_inputs(feeds))
    assert_same_bits(found, outputs or found)
    profile = compiled.profile_of(engine.course)

    delivered_bytes, expected_bytes = Counter(), np.zeros((profile.chip.shown_ipus, profile.chip.tiles), np.int64)
    for number, trips in engine.course.trips.items():
        delivered_bytes.update({tile: trips * size for tile, size in enumerate(backend.delivered_bytes[number])})
    for step in profile.steps:
        expected_bytes[list(step.chips)] += step.trips * step.received_bytes.reshape(len(step.chips), -1)
    chip = profile.chip
    shown = np.arange(chip.replica_ipus * chip.tiles).reshape(-1, chip.tensor_parallel, chip.tiles)[:, 0].reshape(-1)
    assert [delivered_bytes[tile] for tile in shown] == expected_bytes.reshape(-1).tolist()
    assert delivered_bytes.total() == profile.summary()["exchange_bytes"]
    assert (backend.peak_bytes[shown] <= profile.memory.peak_bytes - profile.memory.code_bytes).all()
    check_timeline(profile)
    check_rates(profile, schedule.target)


def check_timeline(profile):
    """No chip does two things at once, every trip is drawn, and the totals are those of the last chip to finish.

    A step waits for more than its chips only if it needs a wire or the I/O tiles, and then for an earlier step's end.
    """
    free, trips, ends = Counter(), Counter(), {0}
    for event in profile.events():
        step = profile.steps[event.step]
        users = [(chip, step.is_background) for chip in step.chips]
        earliest = max(free[user] for user in users)
        assert event.start_cycle == earliest or (step.link_bytes or profile.chip.io_tiles)
        assert event.start_cycle >= earliest
        assert event.start_cycle in ends
        ends.add(end := event.start_cycle + event.trips * step.trip_cycles.total)
        free.update({user: end - free[user] for user in users})
        trips[event.step] += event.trips
    assert [trips[number] for number in range(len(profile.steps))] == [step.trips for step in profile.steps]
    summary = profile.summary()
    assert summary["cycles"]["total"] == max(ends) == sum(op["cycles"] for op in summary["ops"])


def run_on_chips(model, feeds, **options):
    session = ipusim.Session(model, allow_oom=True, **options)
    outputs = session.run(feeds)
    check_rules(session, feeds, outputs)
    return outputs, session.profile
