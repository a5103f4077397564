"""Random mixes of everything that spreads a program over a system."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import ipusim
from ipusim.training.accumulation import FLUSH
from ipusim.training.losses import LABELS
from ipusim.training.program import RATE
from support.chips import check_rules, run_on_chips
from support.effort import examples
from support.models import onnxruntime_outputs
from support.systems import MODELS

SHAPES = [(2, 2, 2), (1, 3, 2), (2, 1, 3), (3, 2, 1), (1, 2, 3), (1, 2, 1), (3, 1, 1), (1, 1, 2), (1, 1, 1)]
OPTIMIZERS = [
    ipusim.SGD(0.1, momentum=0.9),
    ipusim.AdamW(0.01, epsilon=1e-3),
    ipusim.LAMB(0.01, epsilon=1e-3),
    ipusim.LARS(),
]


@st.composite
def systems(draw, offloads):
    """Small tiles make weights come in pieces, and the loss in slices. Small racks put gateways in the way."""
    values = {"link.topology": draw(st.sampled_from(["line", "ladder"])), "link.bytes_per_second": 1e8}
    values |= draw(
        st.sampled_from([{}, {"link.rack_chips": 4, "link.gateway_chips": 2, "link.gateway_bytes_per_second": 3e7}])
    )
    values |= {"tile_memory_bytes": draw(st.sampled_from([638_976, 4000, 1500])), "offchip.bytes_per_second": 1e8}
    return {
        "target": ipusim.load_target(tiles=3, overrides=values),
        "spread": True,
        **dict(zip(("ipus", "tensor_parallel", "replicas"), draw(st.sampled_from(SHAPES)), strict=True)),
        "micro_batches": draw(st.sampled_from([1, 1, 3])),
        "offload": draw(st.lists(st.sampled_from(offloads), unique=True)),
        "io_tiles": draw(st.integers(0, 1)),
        **draw(st.fixed_dictionaries(dict.fromkeys(("fuse", "in_place"), st.booleans()))),
    }


@settings(max_examples=examples(16), phases=[Phase.generate])
@given(name=st.sampled_from(list(MODELS)), system=systems(["weights"]))
def test_any_system_gives_onnxruntimes_outputs_by_the_rules(name, system):
    make, data = MODELS[name]
    model, (feeds, _) = make(), data(system["replicas"] * system["micro_batches"])
    outputs, profile = run_on_chips(model, feeds, **system)
    np.testing.assert_allclose(outputs["y"], onnxruntime_outputs(model, feeds)["y"], atol=1e-5, strict=True)
    summary = profile.summary()
    assert summary["target"]["ipus"] == system["ipus"] * system["tensor_parallel"] * system["replicas"]
    assert len(summary["chips"]) == system["ipus"] * system["tensor_parallel"]
    assert (summary["offchip_bytes"] > 0) == bool(system["offload"])


@settings(max_examples=examples(8), phases=[Phase.generate])
@given(
    name=st.sampled_from(list(MODELS)),
    system=systems(["weights", "optimizer"]),
    optimizer=st.sampled_from(OPTIMIZERS),
    method=st.fixed_dictionaries({"accumulate": st.integers(1, 2), "clip_norm": st.sampled_from([None, 0.5])}),
    saving=st.fixed_dictionaries(dict.fromkeys(("recompute", "shard_optimizer"), st.booleans())),
)
@pytest.mark.thorough
def test_any_system_trains_to_the_plain_weights_through_a_checkpoint(tmp_path, name, system, optimizer, method, saving):
    make, data = MODELS[name]
    model, batches = make(), [data(system["replicas"] * system["micro_batches"], seed) for seed in range(4)]
    with ipusim.TrainingSession(model, optimizer, tiles=1, **method) as plain:
        losses = [plain.step(*batch).loss for batch in batches]
    with ipusim.TrainingSession(model, optimizer, allow_oom=True, **method, **system, **saving) as session:
        own = [session.step(*batch).loss for batch in batches[:3]]
        session.save_checkpoint(tmp_path / "checkpoint")
        own.append(session.step(*batches[3]).loss)
        first = session.weights()
        session.load_checkpoint(tmp_path / "checkpoint")
        assert session.step(*batches[3]).loss == own[3]
        assert own == pytest.approx(losses, rel=1e-4)
        for key, value in session.weights().items():
            np.testing.assert_array_equal(value, first[key])
            np.testing.assert_allclose(value, plain.weights()[key], atol=3e-5, strict=True)
        feeds, labels = batches[0]
        check_rules(session, feeds | {LABELS: labels, RATE: np.array(0.1, np.float32), FLUSH: np.array(True)})
