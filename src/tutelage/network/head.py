"""From hidden states to logits and log-probabilities, for the chosen positions only and a chunk at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tutelage.network.hardware import SIZES


def logprobs_of(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    return -functional.cross_entropy(logits if temperature == 1 else logits / temperature, targets, reduction="none")


class Head:
    """The output layer, with what the model does to its logits afterwards. The probe checks that nothing is missed."""

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        self._model = model
        self._layer = model.get_output_embeddings()
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self._cap = getattr(config, "final_logit_softcapping", None)

    @contextmanager
    def withheld(self) -> Iterator[list[Tensor]]:
        """While the model runs, collect what reaches its output layer, and let it compute no logits."""
        reached: list[Tensor] = []

        def collect(states: Tensor) -> Tensor:
            reached.append(states.squeeze(0))
            return states.new_empty(1, 0, self._layer.out_features)

        self._layer.forward = collect
        try:
            yield reached
        finally:
            del self._layer.forward

    def logits(self, states: Tensor) -> Tensor:
        logits = self._layer(states).float()
        if (bias := getattr(self._model, "final_logits_bias", None)) is not None:
            logits = logits + bias
        if self._scale != 1:
            logits = logits * self._scale
        return torch.tanh(logits / self._cap) * self._cap if self._cap else logits

    def logprobs(self, states: Tensor, targets: Tensor, temperature: float) -> Tensor:
        def of_chunk(states: Tensor, targets: Tensor) -> Tensor:
            return logprobs_of(self.logits(states), targets, temperature)

        rows = max(1, SIZES[states.device.type].logits // self._layer.out_features)
        *earlier, last = zip(states.split(rows), targets.split(rows), strict=True)
        # The backward pass starts with the last chunk, so that one alone keeps its logits.
        return torch.cat([*(checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in earlier), of_chunk(*last)])
