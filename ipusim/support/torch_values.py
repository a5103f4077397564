"""PyTorch's objects among a user's arguments. There are none unless the user has imported it."""

import sys
from typing import Any

import ml_dtypes

from ipusim.errors import Error


def untensored(value: Any) -> Any:
    """A tensor as an array, and anything else as it is. NumPy refuses one that is bfloat16 or takes a gradient."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    try:
        if value.dtype == torch.bfloat16:
            return value.float().numpy(force=True).astype(ml_dtypes.bfloat16)
        return value.numpy(force=True)
    except (RuntimeError, TypeError) as error:
        raise ValueError(error) from None


def check_not_a_module(model: object) -> None:
    """It is callable, and so would be taken for a function that fills a graph."""
    if (torch := sys.modules.get("torch")) and isinstance(model, torch.nn.Module):
        raise Error("a PyTorch module needs an example input; give ipusim.from_torch(module, (example,)) as the model")
