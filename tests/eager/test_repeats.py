"""Equal layers are planned once, and their code is on a tile once."""

import numpy as np
import pytest

import ipusim
from ipusim.planning.search import Search
from support.chips import text_model
from support.models import onnxruntime_outputs


def layers(count, width=48):
    random = np.random.default_rng(0)
    weights = {f"w{n}": random.standard_normal((width, width), np.float32) for n in range(count)}
    body = "".join(f"p{n} = MatMul(h{n}, w{n}) s{n} = Softmax(p{n}) h{n + 1} = Add(s{n}, h{n}) " for n in range(count))
    return text_model(f"g (float[32, {width}] h0) => (float[32, {width}] h{count}) {{ {body} }}", **weights)


@pytest.mark.parametrize("gradients", [(), ("h0",)])
def test_more_layers_take_no_more_planning_and_no_more_kernels(monkeypatch, gradients):
    searches, best = [], Search.best
    monkeypatch.setattr(Search, "best", lambda search: searches.append(search) or best(search))
    target = ipusim.load_target(tiles=12, overrides={"code.vertex_bytes": 0})
    found = []
    for count in (6, 24):
        searches.clear()
        memory = ipusim.estimate(layers(count), target=target, gradients=gradients).memory
        found.append((len(searches), memory.code_bytes.tolist()))
    assert found[0] == found[1]


@pytest.mark.parametrize("tiles", [1, 5, 64])
def test_each_layer_computes_with_its_own_weights(tiles):
    model, feeds = layers(5), {"h0": np.random.default_rng(1).standard_normal((32, 48), np.float32)}
    outputs = ipusim.Session(model, tiles=tiles).run(feeds)
    np.testing.assert_allclose(outputs["h5"], onnxruntime_outputs(model, feeds)["h5"], atol=1e-4)
