"""Calls that the exporter refuses or gets wrong, and what is traced in their places.

Only the module's own calls are seen, and not those inside PyTorch's functions. `translations` mends those too.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.nn import functional

_ATTENTION_RANK = 4
_DIVISOR_POSITION = 6


class Substitutes(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():  # It reads the branches of torch.cond, and would read this too.
            function = _SUBSTITUTES.get(function, function)
        return function(*args, **kwargs or {})


def _attention(query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
    """The exporter wants axes for the batch and the heads, and mistakes the result's strides if the mask is learnt."""
    rank = max(each.ndim for each in (query, key, value))
    operands = (_with_heads(each) for each in (query, key, value))
    result = functional.scaled_dot_product_attention(*operands, attn_mask, *args, **kwargs)
    if attn_mask is not None and attn_mask.requires_grad:
        result = result.clone(memory_format=torch.contiguous_format)
    return result[(0,) * (_ATTENTION_RANK - rank)] if rank < _ATTENTION_RANK else result


def _with_heads(x: torch.Tensor) -> torch.Tensor:
    return x[(None,) * (_ATTENTION_RANK - x.ndim)] if x.ndim < _ATTENTION_RANK else x


def _lstm(x: torch.Tensor, state: Any, *args: Any) -> Any:
    """The exporter leaves out the projection of `proj_size`. A packed sequence has its lengths in second place."""
    is_projected = not isinstance(state, torch.Tensor) and state[0].shape[-1] != state[1].shape[-1]
    return (decomposition_table[torch.ops.aten.lstm.input] if is_projected else torch.lstm)(x, state, *args)


def _class_loss(loss: Callable[..., Any], scores: torch.Tensor, target: torch.Tensor, **settings: Any) -> Any:
    """The exporter ignores `label_smoothing`, refuses probabilities, and takes an unreduced loss for a scalar."""
    share, weight, reduction = settings.get("label_smoothing", 0), settings["weight"], settings["reduction"]
    if settings["size_average"] is not None or settings["reduce"] is not None:
        reduction = torch.nn._reduction.legacy_get_string(settings["size_average"], settings["reduce"])
    if not share and not target.is_floating_point() and reduction != "none":
        return loss(scores, target, **settings)
    axis = min(1, scores.ndim - 1)
    weights = scores.new_ones(1) if weight is None else weight.view(-1, *[1] * (scores.ndim - axis - 1))
    costs = -weights * (scores.log_softmax(axis) if loss is functional.cross_entropy else scores)
    if target.is_floating_point():
        terms, kept = (costs * target).sum(axis), torch.ones_like(costs.select(axis, 0), dtype=torch.bool)
        counts = kept
    else:
        kept = target != settings["ignore_index"]
        labels = torch.where(kept, target, 0)
        terms = costs.gather(axis, labels.unsqueeze(axis)).squeeze(axis)
        counts = kept if weight is None else kept * weight[labels]
    terms = torch.where(kept, (1 - share) * terms + share * costs.mean(axis) if share else terms, 0)
    return terms if reduction == "none" else terms.sum() / (counts.sum() if reduction == "mean" else 1)


def _average_pool(pool: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("divisor_override") or any(args[_DIVISOR_POSITION:]):
        raise NotImplementedError("the exporter ignores a pool's divisor_override; scale its result instead")
    return pool(*args, **kwargs)


def _multinomial(input: torch.Tensor, num_samples: int, replacement: bool = False, **kwargs: Any) -> Any:
    if num_samples > 1 and not replacement:
        raise NotImplementedError("ONNX draws multinomial samples only with replacement")
    return torch.multinomial(input, num_samples, replacement, **kwargs)


def _scatter_reduce(input: Any, dim: int, index: Any, src: Any, reduce: str, *, include_self: bool = True) -> Any:
    """The exporter takes a mean for an assignment."""
    if reduce != "mean":
        return input.scatter_reduce(dim, index, src, reduce, include_self=include_self)
    total = input.scatter_reduce(dim, index, src, "sum", include_self=include_self)
    count = torch.ones_like(input).scatter_reduce(dim, index, torch.ones_like(src), "sum", include_self=include_self)
    return total / count if input.is_floating_point() else total // count


def _scatter_reduce_in_place(input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return input.copy_(_scatter_reduce(input, *args, **kwargs))


def _embedding_bag(input: Any, weight: Any, *, offsets: Any, mode: str, padding_idx: int | None, **others: Any) -> Any:
    """The exporter skips `padding_idx` in loops whose shapes depend on the indices."""
    if padding_idx is None:
        return functional.embedding_bag(input, weight, offsets, mode=mode, **others)
    settings = {name: others[name] for name in ("max_norm", "norm_type", "scale_grad_by_freq")}
    rows, kept = functional.embedding(input, weight, padding_idx, **settings), input != padding_idx % len(weight)
    if (shares := others["per_sample_weights"]) is not None:
        rows = rows * shares[..., None]
    if offsets is None:  # Each row of the input is a bag.
        count, masked = kept.sum(1, keepdim=True), torch.where(kept[..., None], rows, -math.inf if mode == "max" else 0)
        if mode == "max":
            return torch.where(count > 0, masked.amax(1), 0)
        return masked.sum(1) / count.clamp(min=1) if mode == "mean" else masked.sum(1)
    # The padding goes to a further bag, which is dropped.
    count, places = offsets.shape[0], torch.arange(input.shape[0], device=input.device)
    bags = torch.where(kept, (places[:, None] >= offsets).sum(1) - 1, count)[:, None].expand_as(rows)
    empty, reduction = rows.new_zeros(count + 1, rows.shape[1]), "amax" if mode == "max" else mode
    return _scatter_reduce(empty, 0, bags, rows, reduction, include_self=False)[: count - others["include_last_offset"]]


def _log_cum_sum_exp(input: torch.Tensor, dim: int) -> torch.Tensor:
    """The exporter shifts by the largest value of all, beside which those before it may vanish."""
    x, shift = input.movedim(dim, -1), 1
    while shift < x.shape[-1]:
        x = torch.cat([x[..., :shift], torch.logaddexp(x[..., shift:], x[..., :-shift])], -1)
        shift *= 2
    return x.movedim(-1, dim)


def _refuse_new_data(*_: Any) -> None:
    raise NotImplementedError("a trace ignores an assignment to a tensor's .data; use copy_ under torch.no_grad")


_SUBSTITUTES = {
    functional.scaled_dot_product_attention: _attention,
    **{loss: functools.partial(_class_loss, loss) for loss in (functional.cross_entropy, functional.nll_loss)},
    **{pool: functools.partial(_average_pool, pool) for pool in (functional.avg_pool2d, functional.avg_pool3d)},
    functional.embedding_bag: _embedding_bag,
    torch.multinomial: _multinomial,
    torch.Tensor.multinomial: _multinomial,
    torch.scatter_reduce: _scatter_reduce,
    torch.Tensor.scatter_reduce: _scatter_reduce,
    torch.Tensor.scatter_reduce_: _scatter_reduce_in_place,
    torch.logcumsumexp: _log_cum_sum_exp,
    torch.Tensor.logcumsumexp: _log_cum_sum_exp,
    torch.lstm: _lstm,
    torch.Tensor.data.__get__: torch.Tensor.detach,
    torch.Tensor.data.__set__: _refuse_new_data,
}
