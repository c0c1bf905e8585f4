"""Adapters for the networks that work out positions by themselves, from the length of the whole flat run."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import Tensor, nn


class Positions:
    """Gives T5's and BART's families the positions of a forest. Set `current` before running a stack."""

    def __init__(self, model: nn.Module) -> None:
        self.current: Tensor | None = None
        module: Any
        for name, module in model.named_modules():
            if name.endswith("embed_positions") and hasattr(module, "offset"):
                module.forward = partial(self._learned, module)
            elif name.endswith("EncDecAttention"):
                module.register_forward_pre_hook(_without_bias, with_kwargs=True)
            elif getattr(module, "has_relative_attention_bias", False):
                module.compute_bias = partial(_deferred_bias, module.compute_bias)

    def _learned(self, table: Any, *_: Any, **__: Any) -> Tensor:
        assert self.current is not None
        return nn.functional.embedding(self.current + table.offset, table.weight)


def _without_bias(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    # Given None, T5 would fill a matrix of zeros for every pair of tokens in the forest.
    return args, kwargs | {"position_bias": False}


def _deferred_bias(compute: Callable[..., Tensor], *_: Any, **__: Any) -> Callable[[int], Tensor]:
    """In place of a bias for every pair of tokens, a function for the bias by distance, which all layers share."""

    @cache
    def bias(reach: int) -> Tensor:
        return compute(1, 2 * reach + 1, past_seen_tokens=reach)[0, :, 0].flip(1).contiguous()

    return bias
