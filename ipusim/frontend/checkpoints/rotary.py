"""Rotary position embeddings (Su et al., arXiv:2104.09864), and the ways in which configs scale their frequencies."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import FLOAT32, Array
from ipusim.errors import Error
from ipusim.frontend.checkpoints.config import Config


class Rotary(NamedTuple):
    #: In radians for each position, for each pair of a head's first elements.
    frequencies: Array
    #: What the cosines and sines are multiplied by.
    gain: float = 1.0
    #: Whether a pair is two neighbours, and not one element of each half.
    is_interleaved: bool = False

    def table(self, context: int) -> Array:
        """[position, cosine or sine, pair]. The angles are rounded to float32, as transformers has them."""
        angles = np.arange(context, dtype=FLOAT32)[:, None] * self.frequencies.astype(FLOAT32)
        table: Array = (np.stack([np.cos(angles), np.sin(angles)], axis=1) * self.gain).astype(FLOAT32)
        return table


def plain_frequencies(base: float, width: int) -> Array:
    if width < 2 or width % 2 or base <= 1:
        raise Error(f"rotary embeddings need an even width and a rope_theta above 1, not {width} and {base:g}")
    return base ** (-np.arange(0, width, 2) / width)


def rotary_of(config: Config, head_size: int, context: int, *, is_phi: bool = False) -> Rotary:
    """Version 4 of transformers writes `rope_theta` beside `rope_scaling`; version 5 has all in `rope_parameters`.

    Only Phi-3 can rotate a part of each head, and its early configs have other names for longrope.
    """
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise Error("the config's rope_parameters must be one table of settings, the same for all layers")
    outer = ("rope_theta", "partial_rotary_factor", "max_position_embeddings")
    rope = Config(given, {name: config.get(name) for name in outer} | {"rope_type": given.get("type")})
    first = config.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings")
    trained = Config({"original_max_position_embeddings": first}).count(
        "original_max_position_embeddings", rope.count("max_position_embeddings")
    )
    if (share := rope.number("partial_rotary_factor", 1)) > 1 or (share < 1 and not is_phi):
        raise Error(f"the config's partial_rotary_factor must be {'at most 1' if is_phi else '1 in this family'}")
    plain = plain_frequencies(rope.number("rope_theta"), int(head_size * share))
    scalings = _SCALINGS | dict.fromkeys(("su", "yarn") * is_phi, _longrope)
    scaling: _Scaling = rope.choice("rope_type", scalings, "default")
    return scaling(rope, plain, trained, context)


def _factor(rope: Config, otherwise: float | None = None) -> float:
    if not (factor := rope.number("factor", otherwise)):
        raise Error("the factor of the config's rotary scaling must be above 0")
    return factor


def _dynamic(rope: Config, plain: Array, trained: int, context: int) -> Rotary:
    if context > (most := rope.count("max_position_embeddings")):
        raise Error(f"dynamic rotary scaling changes with each token past {most:,}; use a context of at most that")
    return Rotary(plain)


def _llama3(rope: Config, plain: Array, trained: int, context: int) -> Rotary:
    """Waves that turn few times in the first training's context are slowed down, and those between in part."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    kept = ((trained * plain / (2 * math.pi) - low) / max(high - low, 1e-9)).clip(0, 1)
    return Rotary(plain * (kept + (1 - kept) / _factor(rope)))


def _yarn(rope: Config, plain: Array, trained: int, context: int) -> Rotary:
    """Peng et al., arXiv:2309.00071."""
    factor, pairs = _factor(rope, rope.count("max_position_embeddings") / trained), len(plain)

    def pair_with(turns: float) -> float:
        return pairs * math.log(trained / (2 * math.pi * turns)) / math.log(rope.number("rope_theta"))

    def gain(scale: float = 1) -> float:
        return 1 + 0.1 * scale * math.log(max(factor, 1))

    low, high = pair_with(rope.number("beta_fast", 32) or 32), pair_with(rope.number("beta_slow", 1) or 1)
    if rope.flag("truncate", otherwise=True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed = ((np.arange(pairs) - low) / (high - low or 0.001)).clip(0, 1)
    scales = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    usual = gain(scales[0]) / gain(scales[1]) if all(scales) else gain()
    return Rotary(plain * (1 - slowed + slowed / factor), rope.number("attention_factor", usual))


def _longrope(rope: Config, plain: Array, trained: int, context: int) -> Rotary:
    if context > trained:
        raise Error(f"longrope changes all frequencies after {trained:,} tokens; use a context of at most that")
    factors = [Config({"short_factor": each}).number("short_factor") for each in rope.items("short_factor", len(plain))]
    if not factors or not all(factors):
        raise Error(f"the config's short_factor must have {len(plain)} numbers above 0")
    growth = max(_factor(rope, rope.count("max_position_embeddings") / trained), 1)
    gain = math.sqrt(1 + math.log(growth) / math.log(max(trained, 2)))
    return Rotary(plain / factors, rope.number("attention_factor", gain))


#: Takes the settings, the plain frequencies, the context of the first training, and the session's.
_Scaling = Callable[[Config, Array, int, int], Rotary]
_SCALINGS: dict[str, _Scaling] = {
    "default": lambda rope, plain, *_: Rotary(plain),
    "linear": lambda rope, plain, *_: Rotary(plain / _factor(rope)),
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
