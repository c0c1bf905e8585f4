"""The one forward pass, over a forest, that serves training, scoring and generation."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutput

from tutelage.network.attention.interface import IMPLEMENTATION, Layout
from tutelage.network.attention.spans import SpanLayout
from tutelage.network.base import Network, Reading
from tutelage.network.cached import CachedDecoder
from tutelage.network.families import is_t5
from tutelage.network.forest import Branch, Forest, Run, predicting
from tutelage.network.gated import swap_gating
from tutelage.network.head import Head
from tutelage.network.positions import Positions
from tutelage.network.rotary import swap_rotary


class PackedNetwork(Network):
    def __init__(self, model: Any, dtype: torch.dtype, device: torch.device | None = None) -> None:
        super().__init__(model, dtype, device)
        for module in model.modules():
            swap_rotary(module)
            if self.device.type == "cpu":
                swap_gating(module)
            if hasattr(module, "config"):  # T5's stacks have their own copies of it
                module.config._attn_implementation = IMPLEMENTATION
        self.head, self._positions = Head(model), Positions(model)
        layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        self._last_mlp = getattr(layers[-1], "mlp", None) if layers else None

    def extra_bytes_per_token(self, length: int) -> int:
        config = self.model.config.get_text_config()
        if self.device.type == "cpu" and not self.model.training:  # dropout takes the padded kernel
            return 0
        if self.device.type == "cuda" and not is_t5(config) and not getattr(config, "attn_logit_softcapping", None):
            return config.num_hidden_layers * length * self.dtype.itemsize  # the fused kernel keeps only its mask
        return super().extra_bytes_per_token(length)

    @property
    def scored_at_once(self) -> int:
        return self.head.chunk_rows

    def footprint(self, branches: Sequence[Branch]) -> int:
        return len(Forest(branches))

    def packing_order(self, branch: Branch) -> tuple[Any, ...]:
        return branch.order()

    def read(self, branches: Sequence[Branch], temperature: float = 1.0) -> Reading:
        forest = Forest(predicting(branches))
        wanted = [path[branch.scored - 1] for path, branch in zip(forest.paths, branches, strict=True)]
        causal = SpanLayout(forest.decoder.spans, True, self.device)
        across = SpanLayout(forest.cross, False, self.device) if forest.cross else None
        with self.arithmetic():
            encoded = self.encode(forest.encoder) if across else None
            states = self.states_at(np.concatenate(wanted), forest.decoder, encoded, causal, across)
            return Reading(self.head.logprobs(states, self.targets(branches), temperature), states)

    @cached_property
    def decoder(self) -> CachedDecoder:
        return CachedDecoder(self)

    def free_sampling_memory(self) -> None:
        super().free_sampling_memory()
        vars(self).pop("decoder", None)

    def states_at(
        self, wanted: np.ndarray, run: Run, encoded: Tensor | None, causal: Layout, across: Layout | None
    ) -> Tensor:
        """The head's inputs at the flat positions `wanted`."""
        tokens, positions = self.tensor(run.tokens()), self.tensor(run.positions())
        with self._last_mlp_only_at(np.unique(wanted), len(tokens)):
            states = self.states(tokens, positions, encoded, causal, across)
        return states.index_select(0, self.tensor(wanted))

    def encode(self, run: Run) -> Tensor:
        self._positions.current = self.tensor(run.positions())[None]
        layout = SpanLayout(run.spans, False, self.device)
        return self.model.get_encoder()(input_ids=self.tensor(run.tokens())[None], open_layout=layout)[0]

    def states(
        self, tokens: Tensor, positions: Tensor, encoded: Tensor | None, causal: Layout, across: Layout | None
    ) -> Tensor:
        self._positions.current = positions[None]
        inputs: dict[str, Any] = {"input_ids": tokens[None], "position_ids": positions[None]}
        if encoded is not None:
            inputs = {"decoder_input_ids": tokens[None], "encoder_outputs": BaseModelOutput(encoded)}
        with self.head.withheld() as reached:
            self.model(**inputs, use_cache=False, causal_layout=causal, open_layout=across)
        return reached[0]

    @contextmanager
    def _last_mlp_only_at(self, wanted: np.ndarray, size: int) -> Iterator[None]:
        """Nothing reads the last layer's output elsewhere. A recomputed layer would run after the hooks are gone."""
        with ExitStack() as hooks:
            if self._last_mlp is not None and not self._recomputing:
                rows = self.tensor(wanted)

                def select(_: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
                    return tuple(states.index_select(1, rows) for states in inputs)

                def spread(_: Any, __: Any, states: Tensor) -> Tensor:
                    return states.new_zeros(1, size, states.shape[-1]).index_copy(1, rows, states)

                hooks.enter_context(self._last_mlp.register_forward_pre_hook(select))
                hooks.enter_context(self._last_mlp.register_forward_hook(spread))
            yield
