"""The function that transformers' attention modules call, and what it passes on to a layout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn
from transformers import AttentionInterface

IMPLEMENTATION = "tutelage_forest"
_HARMLESS_KEYWORDS = {"position_ids", "use_cache"}


class UnpackableError(Exception):
    """The network does something that a forest cannot reproduce."""


@dataclass(slots=True)
class Scoring:
    """How one layer turns products of queries and keys into weights."""

    scale: float
    softcap: float | None = None
    window: int | None = None
    dropout: float = 0.0
    # reach -> [heads, 2 * reach + 1], for each distance from key to query between -reach and reach
    bias: Callable[[int], Tensor] | None = None


class Layout(Protocol):
    """Who attends to whom. Tensors are [tokens, heads, width], with fewer heads for keys where they are grouped."""

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor: ...


def forest_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    causal_layout: Layout | None = None,
    open_layout: Layout | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: Any = None,
    **unknown: Any,
) -> tuple[Tensor, None]:
    layout = causal_layout if getattr(module, "is_causal", True) else open_layout
    names = [name for name, given in unknown.items() if given is not None and given is not False]
    if unusable := set(names) - _HARMLESS_KEYWORDS:
        raise UnpackableError(f"its attention takes {', '.join(sorted(unusable))}")
    if layout is None or attention_mask is not None or isinstance(position_bias, Tensor):
        raise UnpackableError("its attention has a mask or bias of its own")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    scoring = Scoring(scale, softcap, sliding_window, dropout, position_bias or None)
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    return layout.attend(module, query, key, value, scoring).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, forest_attention)
