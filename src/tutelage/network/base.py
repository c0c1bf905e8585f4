"""What the packed and the plain network have in common."""

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from tutelage.network import hardware, pages
from tutelage.network.families import head_size, vocabulary_tables
from tutelage.network.forest import Branch
from tutelage.network.layers import plain_layers, swap_layers
from tutelage.network.parts import cut
from tutelage.network.projection import Projection
from tutelage.network.quantization import bits_of

_DEPTHS = ("num_decoder_layers", "decoder_layers", "num_hidden_layers")


class Reading(NamedTuple):
    """Of each scored token, branch after branch. Differentiable."""

    logprobs: Tensor
    states: Tensor  # from which the head predicted it


def by_branch(values: Tensor, branches: Sequence[Branch]) -> Sequence[Tensor]:
    return values.split([len(branch.scored) for branch in branches])


class Network(ABC):
    """A transformers model on a device, with products in `dtype`. It takes the model over."""

    def __init__(self, model: Any, dtype: torch.dtype, device: torch.device | None = None) -> None:
        """`device` is where a model that is not there yet will run."""
        self.model, self.dtype, self.device = model.eval(), dtype, device or model.get_input_embeddings().weight.device
        self.plain_layers = plain_layers(model)
        swap_layers(model, dtype)
        self.projections = {name: module for name, module in model.named_modules() if isinstance(module, Projection)}
        self.vocabulary_size: int = vocabulary_tables(model)[-1].weight.shape[0]
        self._recomputing = False
        self.one_thread = threading.RLock()  # a pass keeps state in the modules

    def extra_bytes_per_token(self, length: int) -> int:
        """What training on sequences of `length` takes, beyond what a trial on a few tokens shows."""
        config = self.model.config.get_text_config()
        return 8 * getattr(config, "num_hidden_layers", 1) * getattr(config, "num_attention_heads", 0) * length

    @property
    def keeps_whole_weights(self) -> bool:
        return all(layer.keeps_multiplier for layer in self.projections.values())

    @property
    def scored_at_once(self) -> int:
        """The most tokens of a pass whose logits the backward pass need not compute again."""
        return sys.maxsize

    @abstractmethod
    def footprint(self, branches: Sequence[Branch]) -> int:
        """How many tokens a pass over `branches` computes."""

    @abstractmethod
    def packing_order(self, branch: Branch) -> tuple[Any, ...]:
        """A sort key under which neighbours are cheapest to run together."""

    @abstractmethod
    def read(self, branches: Sequence[Branch], temperature: float = 1.0) -> Reading: ...

    def logprobs(self, branches: Sequence[Branch]) -> Tensor:
        return self.read(branches).logprobs

    def outputs(self, branches: Sequence[Branch]) -> Tensor:
        """What a loss is made from: a language model's log-probabilities, or a classifier's logits."""
        return self.logprobs(branches)

    def trial_branch(self, length: int) -> Branch:
        tokens = (np.arange(length) + 3) % self.vocabulary_size
        return Branch(tokens, tokens if self.model.config.is_encoder_decoder else None, np.array([length - 1]))

    def parts(self, branches: Sequence[Branch]) -> list[Sequence[Branch]]:
        """Consecutive parts of `branches`, which are in packing order, that each suit one pass without gradients."""
        return cut(branches, self.footprint, hardware.SIZES[self.device.type].tokens)

    def in_parts(self, branches: Sequence[Branch], compute: Callable[[Sequence[Any]], Iterable[Any]]) -> list[Any]:
        """What `compute` gives for each branch of a part, in the order of `branches`."""
        found: dict[int, Any] = {}
        for part in self.parts(sorted(branches, key=self.packing_order)):
            found.update(zip(map(id, part), compute(part), strict=True))
        return [found[id(branch)] for branch in branches]

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def inner_matrices(self) -> list[nn.Parameter]:
        """The trained matrices of linear layers and their adapters, without tables and heads."""
        head = self.model.get_output_embeddings()
        layers = [layer for layer in self.projections.values() if layer is not head and layer.out_features > 1]
        found = (each for layer in layers for each in layer.parameters() if each.ndim == 2 and each.requires_grad)
        return list(dict.fromkeys(found))

    def cache_bytes_per_token(self) -> int:
        config = self.model.config.get_text_config()
        groups = getattr(config, "num_key_value_heads", None) or getattr(config, "num_attention_heads", 1)
        layers = next(filter(None, (getattr(config, name, 0) for name in _DEPTHS)), 32)
        return 2 * layers * groups * head_size(config) * self.dtype.itemsize

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Work without gradients, on the weights' fastest form. That is made at first use, and kept."""
        # A cache that was made in the caller's inference mode could not be written outside it.
        with self.one_thread, torch.inference_mode(False), torch.no_grad(), pages.reusing_memory(self.device):
            for projection in self.projections.values():
                if not projection.prepared:
                    projection.prepare(self.device, 8 if projection.expand else projection.simulated_bits)
            yield

    def simulate(self, bits: int | None) -> None:
        """From now on multiply by the weights as the engine quantizes them. Gradients pass straight through."""
        for name in self.plain_layers:
            self.projections[name].simulated_bits = bits_of(self.projections[name], self.model, bits)

    def weights_changed(self) -> None:
        """Drop everything that was derived from a weight which an update has outdated."""
        self.free_sampling_memory()
        for projection in self.projections.values():
            trained = parametrize.is_parametrized(projection) or projection.weight.requires_grad
            projection.forget_derived_weights(of_the_update_only=not trained)

    def free_sampling_memory(self) -> None:
        """Drop the cache and the prepared weights, which a training step has no room for."""
        for projection in self.projections.values():
            if projection.has_weight:
                projection.prepared = None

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
