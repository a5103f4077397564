import numpy as np
import pytest

from ipusim.dtypes import FLOAT16, FLOAT32
from ipusim.kernels.moving import converted, copy

HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


def test_every_half_widens_as_in_numpy():
    for halves in (HALVES, np.broadcast_to(HALVES[::-2, None], (1 << 15, 3)), np.tile(HALVES, 3)):
        assert converted(halves, FLOAT32).tobytes() == halves.astype(np.float32).tobytes()


@pytest.mark.parametrize("extra", [0, 65536, 1e30, np.inf, np.nan])
def test_every_half_and_every_tie_narrows_as_in_numpy(extra):
    exact = np.append(HALVES[:0x7C00].astype(np.float32), np.float32(65536))
    ties = (exact[:-1] + exact[1:]) / 2
    values = np.concatenate(
        [exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), np.float32([1e-42, extra])]
    )
    with np.errstate(over="ignore"):
        for signed in (values, -values):
            assert converted(signed, FLOAT16).tobytes() == signed.astype(np.float16).tobytes()


@pytest.mark.parametrize("dtype", ["bool", "float16", "bfloat16", "int64"])
def test_short_rows_are_copied_whole(dtype):
    values = np.random.default_rng(0).integers(-2, 3, (200, 300, 5)).astype(dtype)[..., 1:4].swapaxes(0, 1)
    out = np.zeros((300, 200, 4), dtype)
    copy(out[..., :3], values)
    np.testing.assert_array_equal(out, np.pad(values, [(0, 0), (0, 0), (0, 1)]))
