import numpy as np
import pytest

import ipusim
from ipusim.sessions import compiler
from support.chips import text_model
from support.models import onnxruntime_outputs


def test_a_product_on_a_crowded_chip_is_planned_again_for_the_room_that_it_has(monkeypatch):
    """The planner takes each chip to hold half of the table, but it all lies beside the product."""
    random = np.random.default_rng(0)
    weights = {name: random.random((rows, 128), np.float32) for name, rows in (("table", 4000), ("w", 128))}
    text = (
        "g (int64[512] i) => (float[512] y) { a = Gather(table, i) p = MatMul(a, w) m = ReduceMax<keepdims=0>(p, last)"
    )
    model = text_model(f"{text} y = Neg(m) }}", last=np.array([1]), **weights)
    target = ipusim.load_target(tiles=4, overrides={"tile_memory_bytes": 710_000})
    options, feeds = {"target": target, "ipus": 2, "pins": {"[apm]": 0, "y": 1}}, {"i": random.integers(4000, size=512)}

    outputs = ipusim.Session(model, **options).run(feeds)

    np.testing.assert_allclose(outputs["y"], onnxruntime_outputs(model, feeds)["y"], rtol=1e-5)
    monkeypatch.setattr(compiler, "_REPLANS", 0)
    with pytest.raises(ipusim.DoesNotFitError):
        ipusim.Session(model, **options).run(feeds)
