"""Fourier transforms, the mel filter bank, and counts of n-grams."""

import numpy as np
import pytest

import ipusim
from support.nodes import Constant, assert_gradients_match_differences, assert_matches_onnxruntime, one_node, run_model

random = np.random.default_rng(0)


def transforms(dtype):
    def x(*shape):
        return random.standard_normal(shape).astype(dtype)

    return [
        one_node("DFT", x(2, 7, 3, 2), Constant(9), inverse=1, opset=17),
        one_node("DFT", x(2, 3, 7, 1), Constant(5), onesided=1),
        one_node("STFT", x(2, 23, 1), Constant(3), x(8)),
        one_node("STFT", x(1, 23, 2), Constant(7), None, Constant(4), onesided=0),
    ]


@pytest.mark.parametrize("case", transforms(np.float32))
def test_transforms_match_onnxruntime(case):
    assert_matches_onnxruntime(*case)


@pytest.mark.parametrize("case", transforms(np.float64))
def test_gradients(case):
    assert_gradients_match_differences(*case)


@pytest.mark.parametrize("length", [1, 5, 8, 13])
def test_the_inverse_of_a_one_sided_spectrum(length):
    x = random.standard_normal((2, 5, 2))
    y = run_model(*one_node("DFT", x, Constant(length), inverse=1, onesided=1))["y"]
    np.testing.assert_allclose(y[..., 0], np.fft.irfft(x[..., 0] + 1j * x[..., 1], length), atol=1e-12)


def test_mel_weights_match_onnxruntime():
    sizes = Constant(40), Constant(400), Constant(16_000)
    assert_matches_onnxruntime(*one_node("MelWeightMatrix", *sizes, np.float32(20), np.float32(7600)))


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_n_grams_match_onnxruntime(mode):
    pool = {"pool_int64s": [0, 1, 0, 1, 2, 2, 1, 0, 2], "ngram_counts": [0, 2, 6], "ngram_indexes": [0, 1, 2, 3, 4]}
    lengths = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 2}
    tokens, weights = random.integers(0, 3, (2, 11)), [0.5, 2.0, 3.0, 4.0, 5.0]
    assert_matches_onnxruntime(*one_node("TfIdfVectorizer", tokens, mode=mode, weights=weights, **pool, **lengths))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (one_node("DFT", np.zeros((1, 5000, 1))), "length is 5,000"),
        (one_node("DFT", np.zeros((1, 4, 3))), "not 3"),
        (one_node("STFT", np.zeros((1, 4, 1)), Constant(0)), "frame_step is 0"),
    ],
)
def test_errors_name_the_value(case, message):
    with pytest.raises(ipusim.Error, match=message):
        run_model(*case)
