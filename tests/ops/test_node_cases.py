"""ONNX's own node tests, through ipusim.backend: each passes, or is refused for a stated reason."""

import re

import numpy as np
import pytest

import ipusim
import ipusim.backend
from support.node_cases import check_case, is_plain, node_cases

# These expect the very numbers that NumPy's generator drew.
DRAWS = re.compile(r"test_bernoulli|test_training_dropout(_default)?(_mask)?$")
# The expected values of these hold more rounding error than their tolerance allows. See the tests below.
INEXACT = {"test_dft_inverse", "test_dft_inverse_opset19", "test_attention_4d_causal_fp16_expanded"}
REFUSED = re.compile(r"test_(nonzero|unique|compress|nonmaxsuppression|image_decoder)")
PARTS = 4


@pytest.mark.parametrize("spread", [False, True])
@pytest.mark.parametrize("part", range(PARTS))
def test_no_case_gives_a_wrong_answer(part, spread):
    faults = []
    for name, case in list(node_cases().items())[part::PARTS]:
        if DRAWS.match(name) or name in INEXACT:
            continue
        try:
            check_case(case, spread=spread)
        except (ipusim.Error, AssertionError) as error:
            if isinstance(error, AssertionError) or (is_plain(case) and not REFUSED.match(name)):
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
