"""Each family against the logits that transformers gave."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ipusim.runtime.ray.connection import connect
from support.decoders import FAMILIES, FOLDER, PROMPTS, assert_as_transformers, copied, greedy, session

TWO_CHIPS = {"ipus": 2, "tiles": 4, "spread": True, "batch_size": 3}


def families(*always):
    """The others run with --thorough."""
    cases = [pytest.param(name, marks=() if name in always else pytest.mark.thorough) for name in FAMILIES]
    return pytest.mark.parametrize("family", cases)


@pytest.fixture(scope="module")
def _ray():
    """One private Ray for all the sessions of this file."""
    with connect():
        yield


@families(*FAMILIES)
def test_a_batch_of_unequal_prompts(family):
    assert_as_transformers(greedy(session(family, batch_size=3)), family)


@families(*FAMILIES)
def test_each_prompt_alone(family):
    assert_as_transformers(greedy(session(family)), family)


@families(*FAMILIES)
def test_micro_batches_on_two_chips(family):
    assert_as_transformers(greedy(session(family, micro_batches=3, **TWO_CHIPS)), family)


@families("llama")
@pytest.mark.usefixtures("_ray")
def test_two_chips_with_the_same_bits_on_ray(family):
    here = session(family, **TWO_CHIPS)
    assert_as_transformers(logits := greedy(here), family)
    assert all(chip["resident_bytes"] for chip in here.estimate().summary()["decode"]["chips"])
    with session(family, backend="ray", actors=2, **TWO_CHIPS) as on_ray:
        for _ in range(2):  # The second time, the actors go back to programs that they have kept.
            assert greedy(on_ray).tobytes() == logits.tobytes()


@families("llama", "phi3")
def test_the_config_as_transformers_4_writes_it(family):
    assert_as_transformers(greedy(session(FOLDER / family / "config4.json"), PROMPTS[:1]), family, slice(1))


@pytest.mark.parametrize("family", [pytest.param("qwen3_moe", marks=pytest.mark.thorough), "mixtral"])
def test_experts_that_are_stacked_in_two_tensors(family, tmp_path):
    file = copied(family, tmp_path) / "model.safetensors"
    weights = {name.replace("block_sparse_moe", "mlp"): each for name, each in load_file(file).items()}
    gate, up, down = ("w1", "w3", "w2") if family == "mixtral" else ("gate_proj", "up_proj", "down_proj")

    def stacked(layer, module):
        names = sorted(name for name in weights if name.startswith(layer) and name.endswith(f".{module}.weight"))
        return np.stack([weights.pop(name) for name in names])

    for layer in {name.partition("experts")[0] + "experts" for name in weights if "experts" in name}:
        weights[f"{layer}.gate_up_proj"] = np.concatenate([stacked(layer, gate), stacked(layer, up)], axis=1)
        weights[f"{layer}.down_proj"] = stacked(layer, down)
    save_file(weights, file)
    assert_as_transformers(greedy(session(tmp_path), PROMPTS[:1]), family, slice(1))
