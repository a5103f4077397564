"""Calls that the exporter refuses or gets wrong, and what is traced in their places."""

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table

_ATTENTION_RANK = 4
_attend = torch.nn.functional.scaled_dot_product_attention


class Substitutes(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():  # It reads the branches of torch.cond, and would read this too.
            function = _SUBSTITUTES.get(function, function)
        return function(*args, **kwargs or {})


def _attention(query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
    """The exporter wants axes for the batch and the heads, and mistakes the result's strides if the mask is learnt."""
    rank = max(each.ndim for each in (query, key, value))
    operands = (_with_heads(each) for each in (query, key, value))
    result = _attend(*operands, attn_mask, *args, **kwargs)
    if attn_mask is not None and attn_mask.requires_grad:
        result = result.clone(memory_format=torch.contiguous_format)
    return result[(0,) * (_ATTENTION_RANK - rank)] if rank < _ATTENTION_RANK else result


def _with_heads(x: torch.Tensor) -> torch.Tensor:
    return x[(None,) * (_ATTENTION_RANK - x.ndim)] if x.ndim < _ATTENTION_RANK else x


def _lstm(x: torch.Tensor, state: Any, *args: Any) -> Any:
    """The exporter leaves out the projection of `proj_size`. A packed sequence has its lengths in second place."""
    is_projected = not isinstance(state, torch.Tensor) and state[0].shape[-1] != state[1].shape[-1]
    return (decomposition_table[torch.ops.aten.lstm.input] if is_projected else torch.lstm)(x, state, *args)


def _refuse_new_data(*_: Any) -> None:
    raise NotImplementedError("a trace ignores an assignment to a tensor's .data; use copy_ under torch.no_grad")


_SUBSTITUTES = {
    _attend: _attention,
    torch.lstm: _lstm,
    torch.Tensor.data.__get__: torch.Tensor.detach,
    torch.Tensor.data.__set__: _refuse_new_data,
}
