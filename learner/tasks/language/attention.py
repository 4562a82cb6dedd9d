"""Causal attention over rows that are packed into one sequence, with no mask between them.

A mask turns flash attention off, and a dense one costs the square of the whole sequence. Where a
GPU has flash attention, one call takes all rows. Elsewhere each row gets a call of its own.

Rows that begin alike, as with one system prompt, hold those tokens once. The first row has them,
and the others take their keys and values from there.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention import varlen
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers.integrations import sdpa_attention

NAME = "skerry_packed"
"""The name under which transformers' `attn_implementation` finds it."""

_VARLEN_SHARES_KEYS = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
_SHORT_ROW = 512
_UNSUPPORTED = "softcap", "s_aux", "position_bias"


@dataclass(frozen=True)
class PackedRows:
    """The model hands it down to its attention layers, as the argument `packed_rows`."""

    lengths: Sequence[int]
    """Each row's length in the packed sequence."""
    key_lengths: Sequence[int]
    """Each row's length with the shared prefix."""
    offsets: Tensor
    """Where each row starts, and last the total. In int32, on the device."""
    key_offsets: Tensor
    key_places: Tensor | None
    """Where in the sequence each row's keys are, if any are shared."""


@dataclass(frozen=True)
class _Window:
    """Stands in for a mask: how many tokens a layer sees, or None for all before it."""

    size: int | None


def _describe_mask(local_size: int | None = None, **_: Any) -> _Window:
    return _Window(local_size)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Window,
    dropout: float = 0.0,
    scaling: float | None = None,
    packed_rows: PackedRows | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, tokens, width), and returns (batch, tokens, heads, width)."""
    window = attention_mask.size
    if window is not None and window != options.get("sliding_window"):
        raise NotImplementedError("its local attention is not a sliding window")
    if any(options.get(name) is not None for name in _UNSUPPORTED):
        raise NotImplementedError("its attention has a cap, a sink or a bias")
    # Rotation by float32 angles promotes these, and autocast does not cover the flash kernel.
    query, key = query.to(value.dtype), key.to(value.dtype)
    if packed_rows and packed_rows.key_places is not None:
        places = packed_rows.key_places
        key, value = (
            tensor.transpose(1, 2).index_select(1, places).transpose(1, 2)
            for tensor in (key, value)
        )
    takes_all = _has_flash(query, key, value) and packed_rows is not None and not dropout
    shares_keys = _VARLEN_SHARES_KEYS if takes_all else _kernel_shares_keys(key)
    if not shares_keys and (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    if takes_all and packed_rows is not None:
        return _all_rows(query, key, value, packed_rows, window, scaling), None
    own = list(packed_rows.lengths) if packed_rows else [query.shape[2]]
    seen = list(packed_rows.key_lengths) if packed_rows else own
    parts = (query, own), (key, seen), (value, seen)
    rows = zip(
        *(tensor.transpose(1, 2).split(lengths, 1) for tensor, lengths in parts), strict=True
    )
    outputs = [_one_row(q, k, v, window, dropout, scaling) for q, k, v in rows]
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0].contiguous(), None


def _has_flash(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if query.is_cpu or query.shape[-1] % 8:
        return False
    cuda = torch.backends.cuda
    return cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, None, 0.0, True, True))


def _kernel_shares_keys(key: Tensor) -> bool:
    """Whether several heads can read one key head. If not, the keys must be repeated.

    On a GPU only the flash kernel can. Elsewhere torch falls back to its math kernel, which holds
    all of the scores.
    """
    return key.is_cpu or _has_flash(key, key, key)


def _stock_shares_keys(
    mask: Tensor | None, key: Tensor, *more: Any, stock: Any = sdpa_attention.use_gqa_in_sdpa
) -> bool:
    """Corrects transformers, which takes every GPU to have flash attention that shares keys."""
    return bool(stock(mask, key, *more)) and _kernel_shares_keys(key)


def _all_rows(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rows: PackedRows,
    window: int | None,
    scaling: float | None,
) -> Tensor:
    """Where a row has more keys than queries, the kernel lines up their ends."""
    longest = max(rows.key_lengths)
    flat = [tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value)]
    options: dict[str, Any] = {"enable_gqa": True} if key.shape[1] != query.shape[1] else {}
    reach = -1 if window is None or window >= longest else window - 1
    bounds = rows.offsets, rows.key_offsets, max(rows.lengths), longest
    output = varlen.varlen_attn(
        flat[0], flat[1], flat[2], *bounds, scale=scaling, window_size=(reach, 0), **options
    )
    assert isinstance(output, Tensor)
    return output[None]


def _one_row(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: int | None,
    dropout: float,
    scaling: float | None,
) -> Tensor:
    """Takes and returns (batch, tokens, heads, width)."""
    queries, keys, mask = query.shape[1], key.shape[1], None
    shared, reach = keys - queries, min(window or keys, keys)
    if shared and keys > _SHORT_ROW:  # Idle queries cost less than a mask does.
        whole = pad(query, (0, 0, 0, 0, shared, 0))
        return _one_row(whole, key, value, window, dropout, scaling)[:, shared:]
    if shared or reach < keys:
        mask = (
            query.new_ones(queries, keys, dtype=torch.bool).tril_(shared).triu_(shared + 1 - reach)
        )
    return scaled_dot_product_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        mask,
        dropout,
        is_causal=mask is None,
        scale=scaling,
        enable_gqa=key.shape[2] != query.shape[2],
    ).transpose(1, 2)


sdpa_attention.use_gqa_in_sdpa = _stock_shares_keys
transformers.AttentionInterface.register(NAME, _attend)
transformers.AttentionMaskInterface.register(NAME, _describe_mask)
