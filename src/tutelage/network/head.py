"""From hidden states to logits and log-probabilities, for the chosen positions only and a chunk at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tutelage.network.hardware import SIZES
from tutelage.network.kernels.launch import DTYPES, as_array, share_threads
from tutelage.network.kernels.simd import LANES
from tutelage.network.kernels.softmax import log_normalizers, to_probabilities


def logprobs_of(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """The backward pass may overwrite `logits`."""
    logits = logits if temperature == 1 else logits.float() / temperature
    if logits.is_cpu and logits.dtype in DTYPES and logits.shape[1] >= LANES:
        return _LogprobsOnCpu.apply(logits.contiguous(), targets)
    return -functional.cross_entropy(logits.float(), targets, reduction="none")


class _LogprobsOnCpu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        normalizers = torch.empty(len(logits), dtype=torch.float32)
        share_threads()
        log_normalizers(normalizers.numpy(), as_array(logits))
        logprobs = logits.gather(1, targets[:, None])[:, 0].float() - normalizers
        ctx.save_for_backward(logits, targets, normalizers, logprobs)
        return logprobs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        logits, targets, normalizers, logprobs = ctx.saved_tensors
        to_probabilities(as_array(logits), normalizers.numpy(), as_array(-grad))
        return logits.scatter_(1, targets[:, None], (-grad * logprobs.expm1()).to(logits.dtype)[:, None]), None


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

    @property
    def chunk_rows(self) -> int:
        device = self._model.device.type
        in_place = device == "cpu" and self._layer.dtype in DTYPES and not self._cap  # as against four copies
        return max(1, SIZES[device].logits * (4 if in_place else 1) // self._layer.out_features)

    def logits(self, states: Tensor) -> Tensor:
        return self._logits(states).float()

    def _logits(self, states: Tensor) -> Tensor:
        logits = self._layer(states)
        if (bias := getattr(self._model, "final_logits_bias", None)) is not None:
            logits = logits.float() + bias
        if self._scale != 1:
            logits = logits.float() * self._scale
        return torch.tanh(logits.float() / self._cap) * self._cap if self._cap else logits

    def logprobs(self, states: Tensor, targets: Tensor, temperature: float) -> Tensor:
        def of_chunk(states: Tensor, targets: Tensor) -> Tensor:
            return logprobs_of(self._logits(states), targets, temperature)

        edges = list(range(len(states), 0, -self.chunk_rows))[:0:-1]
        *earlier, last = zip(states.tensor_split(edges), targets.tensor_split(edges), strict=True)
        # The backward pass starts with the last chunk, so that one alone keeps its logits.
        return torch.cat([*(checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in earlier), of_chunk(*last)])
