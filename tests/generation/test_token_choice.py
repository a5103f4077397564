import numpy as np
import pytest

import ipusim
from ipusim.generation.sampling import Sampling

SHARES = np.array([0.15, 0.5, 0.05, 0.3])
LOGITS = (np.log(SHARES) + 100).astype(np.float32)


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(), [0, 1, 0, 0]),
        (Sampling(1), SHARES),
        (Sampling(0.5), SHARES**2),
        (Sampling(1e-320), [0, 1, 0, 0]),
        (Sampling(1, top_k=2), [0, 5, 0, 3]),
        (Sampling(1, top_k=99), SHARES),
        (Sampling(1, top_p=0.01), [0, 1, 0, 0]),
        (Sampling(1, top_p=0.79), [0, 5, 0, 3]),
        (Sampling(1, top_p=0.81), [15, 50, 0, 30]),
        # The share is of what the temperature and top_k have left.
        (Sampling(1, top_k=2, top_p=0.6), [0, 1, 0, 0]),
        (Sampling(0.5, top_p=0.9), [0, 25, 0, 9]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_the_chances_follow_the_formulas(sampling, weights):
    np.testing.assert_allclose(sampling.chances(LOGITS), np.divide(weights, np.sum(weights)), atol=1e-5)


def test_tokens_are_drawn_by_their_chances():
    random, sampling = np.random.default_rng(0), Sampling(1, top_k=3)
    counts = np.bincount([sampling.choose(LOGITS, random) for _ in range(2000)], minlength=4)
    np.testing.assert_allclose(counts / 2000, np.array([15, 50, 0, 30]) / 95, atol=0.03)
    assert counts[2] == 0


def test_logits_that_overflowed_are_an_error():
    with pytest.raises(ipusim.Error, match="not finite"):
        Sampling().choose(np.array([0, np.nan]), np.random.default_rng(0))


@pytest.mark.parametrize(
    "given",
    [{"temperature": each} for each in (-1, np.nan, np.inf, "1")]
    + [{"top_p": each, "temperature": 1} for each in (0, 1.5, None)]
    + [{"top_k": each, "temperature": 1} for each in (0, 1.5)]
    + [{"top_k": 5}, {"top_p": 0.5}],
    ids=str,
)
def test_a_bad_setting_is_named(given):
    with pytest.raises(ipusim.Error, match=next(iter(given))):
        Sampling(**given)
