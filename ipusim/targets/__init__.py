"""The hardware, as data."""

from ipusim.targets.files import BUILT_IN, load_target, target_toml, target_values
from ipusim.targets.target import Target

__all__ = ["BUILT_IN", "Target", "load_target", "target_toml", "target_values"]
