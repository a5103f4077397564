"""How large a decoder is on its chips, and how quickly it generates."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ipusim.deployment import Deployment
from ipusim.ir.operators import OperatorGraph
from ipusim.options import Options, all_options
from ipusim.passes.composites import expand_composites
from ipusim.passes.dead_code import drop_dead_code
from ipusim.passes.packing import pack_weights
from ipusim.passes.precision import narrow_precision
from ipusim.profiling.profile import Profile


@dataclass(frozen=True)
class GenerationEstimate:
    #: One chunk of the prompts, of which there are `chunks`; and one token of each row, at the full context.
    prefill: Profile
    decode: Profile
    chunks: int
    parameters: int
    #: Of one copy of the weights, and of the whole batch's cache.
    weight_bytes: int
    cache_bytes: int

    @property
    def fuller(self) -> Profile:
        """The program whose fullest tile needs more."""
        return max(self.prefill, self.decode, key=lambda profile: profile.memory.max_tile_bytes)

    def summary(self) -> dict[str, Any]:
        """The figures that `--json` prints."""
        prefill, decode = self.prefill.summary(), self.decode.summary()
        return {
            "time_to_first_token_seconds": self.chunks * prefill["seconds"],
            "time_per_token_seconds": decode["seconds"],
            "tokens_per_second": decode["samples_per_second"],
            "joules_to_first_token": self.chunks * prefill["energy_joules"],
            "joules_per_token": decode["joules_per_sample"],
            "parameters": self.parameters,
            "weight_bytes": self.weight_bytes,
            "cache_bytes": self.cache_bytes,
            "fits": self.fuller.memory.fits,
            "total_ipus": self.decode.chip.ipus,
            "prefill_chunks": self.chunks,
            "prefill": prefill,
            "decode": decode,
        }


def stored_bytes(step: OperatorGraph, weights: Collection[str], options: Options) -> tuple[int, int]:
    """Of the weights and of the cache, in the types that the tiles hold them in, before any is cut or copied."""
    tables = {variable.index for variable in step.constants if variable.name not in weights}
    stored, plain = step, all_options({**options, "ipus": 1, "pins": {}, "offload": ()})
    for each in (pack_weights, expand_composites, drop_dead_code, narrow_precision):
        stored = each(stored, plain)
    cache_bytes = sum(each.variable.chip_bytes for each in stored.carried.values()) * Deployment.of(options).parts
    return sum(variable.chip_bytes for variable in stored.constants if variable.index not in tables), cache_bytes
