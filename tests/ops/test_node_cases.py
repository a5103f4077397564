"""ONNX's own node tests, through ipusim.backend: each passes, or is refused for a stated reason."""

import re

import numpy as np
import pytest

import ipusim
import ipusim.backend
from support import effort
from support.node_cases import check_case, is_plain, node_cases, with_computed_inputs

# These expect the very numbers that NumPy's generator drew.
DRAWS = re.compile(r"test_bernoulli|test_training_dropout(_default)?(_mask)?$")
# The expected values of these hold more rounding error than their tolerance allows. See the tests below.
INEXACT = {"test_dft_inverse", "test_dft_inverse_opset19", "test_attention_4d_causal_fp16_expanded"}
REFUSED = re.compile(r"test_image_decoder")
# These repeat other cases, each as a hundred nodes, so all but a quarter are left to --thorough.
SLOW = re.compile(r"test_.*attention.*_expanded")
PARTS = 4


@pytest.mark.parametrize("turn", [0, pytest.param(1, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("part", range(PARTS))
def test_no_case_gives_a_wrong_answer(part, turn):
    """A case runs with spread in one turn, and without in the other."""
    faults = []
    for name, case in list(node_cases().items())[part::PARTS]:
        if DRAWS.match(name) or name in INEXACT or (SLOW.match(name) and part and not effort.is_thorough):
            continue
        try:
            check_case(case, spread=(part + turn) % 2 == 0)
        except (ipusim.Error, AssertionError) as error:
            if isinstance(error, AssertionError) or (is_plain(case) and not REFUSED.match(name)):
                faults.append(f"{name}: {error}")
    assert not faults


@pytest.mark.parametrize("part", [0, *(pytest.param(part, marks=pytest.mark.thorough) for part in range(1, 16))])
def test_any_input_may_be_one_that_the_tiles_compute(part):
    faults = []
    for name, case in list(node_cases().items())[part::16]:
        if is_plain(case) and not (DRAWS.match(name) or name in INEXACT or REFUSED.match(name) or SLOW.match(name)):
            try:
                check_case(with_computed_inputs(case))
            except (ipusim.Error, AssertionError) as error:
                faults.append(f"{name}: {error}")
    assert not faults


def test_at_least_1800_plain_cases_must_pass():
    names = [name for name, case in node_cases().items() if is_plain(case)]
    assert sum(not (DRAWS.match(name) or name in INEXACT or REFUSED.match(name)) for name in names) >= 1800


def exact_inverse_dft(x, *_):
    spectrum = np.fft.ifft(x[..., 0].astype(float) + 1j * x[..., 1], axis=1)
    return np.stack([spectrum.real, spectrum.imag], axis=-1)


def exact_causal_attention(q, k, v):
    scores = q.astype(float) @ k.astype(float).swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    weights = np.exp(scores) * np.tri(*scores.shape[-2:])
    return weights / weights.sum(axis=-1, keepdims=True) @ v


@pytest.mark.parametrize("name", sorted(INEXACT))
def test_where_the_expected_values_are_inexact_ours_are_as_near_the_exact_ones(name):
    case = node_cases()[name]
    ((inputs, (expected,)),) = case.data_sets
    exact = (exact_inverse_dft if "dft" in name else exact_causal_attention)(*inputs)
    (ours,) = ipusim.backend.run_model(case.model, inputs)
    unit = np.finfo(ours.dtype).eps * np.abs(exact).max()
    assert np.abs(ours - exact).max() <= max(np.abs(expected - exact).max(), unit)


@pytest.mark.parametrize("prefix", ["test_rotary_embedding", "test_linear_attention_decode_step", "test_causal_conv"])
def test_gradients_through_bodies_that_take_no_float64(prefix):
    case = next(case for name, case in node_cases().items() if name.startswith(prefix) and is_plain(case))
    feeds = {info.name: value for info, value in zip(case.model.graph.input, case.data_sets[0][0], strict=True)}
    floats = [name for name, value in feeds.items() if value.dtype == np.float32]
    session, random = ipusim.Session(case.model, tiles=3, spread=True, gradients=floats), np.random.default_rng(0)
    gradients = session.run(feeds)

    def total(values):
        outputs = session.run(values)
        return sum(outputs[info.name].sum(dtype=float) for info in case.model.graph.output)

    assert floats
    for name in floats:
        step = np.float32(0.01) * random.standard_normal(feeds[name].shape, np.float32)
        change = (total(feeds | {name: feeds[name] + step}) - total(feeds | {name: feeds[name] - step})) / 2
        assert (gradients[f"{name}.grad"] * step).sum() == pytest.approx(change, rel=5e-3, abs=1e-4)
