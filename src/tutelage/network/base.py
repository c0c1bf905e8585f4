"""What the packed and the plain network have in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from tutelage.network.forest import Branch
from tutelage.network.layers import swap_layers
from tutelage.network.projection import Projection

# Given the logits of the rows still running, returns each one's next token and the indices of those that go on.
Chooser = Callable[[Tensor], tuple[Tensor, list[int]]]


class Network(ABC):
    """A transformers model on a device, with products in `dtype`. It takes the model over."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self.model, self.dtype, self.device = model.eval(), dtype, model.device
        swap_layers(model, dtype)
        self.projections = {name: module for name, module in model.named_modules() if isinstance(module, Projection)}
        self.vocabulary_size: int = model.get_output_embeddings().weight.shape[0]
        self._recomputing = False

    @property
    def widest_batch(self) -> float:
        """The most tokens, in the longest prompt and the longest answer together, that rows can be decoded over."""
        return math.inf

    def extra_bytes_per_token(self, length: int) -> int:
        """What training on sequences of `length` takes, beyond what a trial on a few tokens shows."""
        config = self.model.config.get_text_config()
        return 8 * getattr(config, "num_hidden_layers", 1) * getattr(config, "num_attention_heads", 0) * length

    @abstractmethod
    def footprint(self, branches: Sequence[Branch]) -> int:
        """How many tokens a pass over `branches` computes."""

    @abstractmethod
    def packing_order(self, branch: Branch) -> tuple[Any, ...]:
        """A sort key under which neighbours are cheapest to run together."""

    @abstractmethod
    def logprobs(self, branches: Sequence[Branch]) -> Tensor:
        """The log-probability of each scored token, branch after branch. Differentiable."""

    @abstractmethod
    def decode(self, prompts: Sequence[Branch], choose: Chooser, most_tokens: int) -> None:
        """Extend `prompts` a token at a time, until `choose` lets none go on, which is by `most_tokens`."""

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def cache_bytes_per_token(self) -> int:
        config = self.model.config.get_text_config()
        hidden, heads = getattr(config, "hidden_size", 4096), getattr(config, "num_attention_heads", 1)
        width = getattr(config, "head_dim", None) or hidden // heads
        groups = getattr(config, "num_key_value_heads", None) or heads
        return 2 * getattr(config, "num_hidden_layers", 32) * groups * width * self.dtype.itemsize

    def weights_changed(self) -> None:
        """Drop every copy that was derived from a weight which an update has outdated."""
        for projection in self.projections.values():
            if parametrize.is_parametrized(projection) or projection.weight.requires_grad:
                projection.forget_derived_weights()

    def recompute_activations(self) -> None:
        """From now on keep only each layer's input, and run the layer again in the backward pass."""
        for layer in self.model.modules():
            if isinstance(layer, GradientCheckpointingLayer) and not self._recomputing:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        self._recomputing = True

    @contextmanager
    def arithmetic(self) -> Iterator[None]:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            yield

    def tensor(self, ids: np.ndarray) -> Tensor:
        return torch.from_numpy(ids).to(self.device)

    def targets(self, branches: Sequence[Branch]) -> Tensor:
        return self.tensor(np.concatenate([branch.tokens[branch.scored] for branch in branches]))
