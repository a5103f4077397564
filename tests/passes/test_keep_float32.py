"""The option `keep_float32`."""

import numpy as np
import pytest

import ipusim
from support import decoders
from support.chips import feeds_for, residual_network, run_on_chips, text_model
from support.running import assert_same_bits

HALF = {"precision": "float16", "tiles": 4, "spread": True}


@pytest.mark.parametrize("options", [{}, {"fuse": False}, {"splits": {"p": {"columns_slices": 2}}}, {"ipus": 2}])
def test_a_node_that_overflows_is_spared(options):
    text = "g (float[2, 8] x) => (float[2, 8] y) { r = Relu(x) p = MatMul(r, w) y = Log(p) }"
    model, feeds = text_model(text, w=np.full((8, 8), 1e4, np.float32)), {"x": np.ones((2, 8), np.float32)}
    assert np.isinf(ipusim.Session(model, fuse=False, **HALF).run(feeds)["y"]).all()
    outputs, _ = run_on_chips(model, feeds, keep_float32="p", **HALF, **options)
    np.testing.assert_allclose(outputs["y"], np.log(8e4), rtol=1e-3)


def test_keeping_every_node_is_float32():
    model, feeds, options = residual_network(), feeds_for(4), {"tiles": 4, "spread": True, "gradients": ["x", "w1"]}
    kept = ipusim.Session(model, precision="float16", keep_float32=["*"], **options)
    plain = ipusim.Session(model, **options)
    assert_same_bits(kept.run(feeds), plain.run(feeds))
    assert kept.profile.cycles == plain.profile.cycles


def test_a_product_that_is_kept_runs_at_the_rate_of_float32():
    text = "g (float[256, 256] x) => (float[256, 256] y) { r = Relu(x) y = MatMul(r, w) }"
    model = text_model(text, w=np.zeros((256, 256), np.float32))
    kept, plain = ipusim.estimate(model, keep_float32="y", **HALF), ipusim.estimate(model, tiles=4, spread=True)
    assert kept.cycles.compute == pytest.approx(plain.cycles.compute, rel=0.05)


def test_a_name_that_matches_nothing_is_refused():
    with pytest.raises(ipusim.Error, match=r"matches 'p11' of keep_float32; the closest names are p1"):
        ipusim.estimate(residual_network(), dims={"batch": 1}, keep_float32=["p11"], **HALF)


def test_a_decoder_takes_the_node_that_only_its_prefill_has():
    plain, kept = (decoders.session("qwen3", precision="float16", keep_float32=each) for each in ([], ["/last"]))
    assert kept.operator_graph() != plain.operator_graph()
    assert kept.estimate().decode.cycles == plain.estimate().decode.cycles
