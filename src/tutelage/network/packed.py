"""The one forward pass, over a forest, that serves training, scoring and generation."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutput

from tutelage.network.attention.cache import Cache
from tutelage.network.attention.interface import IMPLEMENTATION, Layout
from tutelage.network.attention.spans import SpanLayout
from tutelage.network.base import Chooser, Network
from tutelage.network.families import is_t5
from tutelage.network.forest import Branch, Forest, Run
from tutelage.network.gated import swap_gating
from tutelage.network.head import Head
from tutelage.network.parts import cut
from tutelage.network.positions import Positions
from tutelage.network.rotary import swap_rotary

PREFILL_TOKENS = {"cpu": 2048, "cuda": 16384, "mps": 4096}


class PackedNetwork(Network):
    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        super().__init__(model, dtype)
        for module in model.modules():
            swap_rotary(module)
            if self.device.type == "cpu":
                swap_gating(module)
            if hasattr(module, "config"):  # T5's stacks have their own copies of it
                module.config._attn_implementation = IMPLEMENTATION
        self._head, self._positions = Head(model), Positions(model)
        layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        self._last_mlp = getattr(layers[-1], "mlp", None) if layers else None

    def extra_bytes_per_token(self, length: int) -> int:
        config = self.model.config.get_text_config()
        if self.device.type == "cpu" and not self.model.training:  # dropout takes the padded kernel
            return 0
        if self.device.type == "cuda" and not is_t5(config) and not getattr(config, "attn_logit_softcapping", None):
            return config.num_hidden_layers * length * self.dtype.itemsize  # the fused kernel keeps only its mask
        return super().extra_bytes_per_token(length)

    def footprint(self, branches: Sequence[Branch]) -> int:
        return len(Forest(branches))

    def packing_order(self, branch: Branch) -> tuple[Any, ...]:
        return branch.order()

    def logprobs(self, branches: Sequence[Branch]) -> Tensor:
        # Nothing from the last scored token on predicts anything.
        forest = Forest([Branch(branch.tokens[: branch.scored[-1]], branch.source) for branch in branches])
        wanted = [path[branch.scored - 1] for path, branch in zip(forest.paths, branches, strict=True)]
        with self.arithmetic():
            states, _ = self._run(forest, np.concatenate(wanted), *self._layouts(forest))
            return self._head.logprobs(states, self.targets(branches))

    @torch.no_grad()
    def decode(self, prompts: Sequence[Branch], choose: Chooser, most_tokens: int) -> None:
        own = Cache([len(prompt.tokens) for prompt in prompts], True, self.device)
        sources = [len(prompt.source) for prompt in prompts if prompt.source is not None]
        cross = Cache(sources, False, self.device) if sources else None
        with self.arithmetic():
            states, encoded = self._prefill(prompts, own, cross)
            while True:
                tokens, going_on = choose(self._head.logits(states))
                if not going_on:
                    return
                if len(going_on) < len(tokens):
                    rows = torch.tensor(going_on, device=self.device)
                    tokens = tokens[rows]
                    for cache in filter(None, (own, cross)):
                        cache.keep(rows)
                states = self._run_decoder(tokens, own.advance(), encoded, own, cross)

    def _prefill(self, prompts: Sequence[Branch], own: Cache, cross: Cache | None) -> tuple[Tensor, Tensor | None]:
        parts, row = [], 0
        for part in cut(prompts, self.footprint, PREFILL_TOKENS[self.device.type]):
            forest = Forest(part)
            causal, across = self._layouts(forest)
            causal = own.recording(causal, row, forest.paths)
            if cross and across:
                across = cross.recording(across, row, forest.source_paths)
            states, encoded = self._run(forest, np.array([path[-1] for path in forest.paths]), causal, across)
            parts.append(states)
            row += len(part)
        # Cross-attention projects whatever it is given; its real keys are cached, so one token will do.
        return torch.cat(parts), None if encoded is None else encoded[:, :1]

    def _layouts(self, forest: Forest) -> tuple[Layout, Layout | None]:
        across = SpanLayout(forest.cross, False, self.device) if forest.cross else None
        return SpanLayout(forest.decoder.spans, True, self.device), across

    def _run(
        self, forest: Forest, wanted: np.ndarray, causal: Layout, across: Layout | None
    ) -> tuple[Tensor, Tensor | None]:
        """The head's inputs at the flat positions `wanted`, and the encoder's output."""
        encoded = self._run_encoder(forest.encoder) if across else None
        tokens, positions = self.tensor(forest.decoder.tokens()), self.tensor(forest.decoder.positions())
        with self._last_mlp_only_at(np.unique(wanted), len(tokens)):
            states = self._run_decoder(tokens, positions, encoded, causal, across)
        return states.index_select(0, self.tensor(wanted)), encoded

    def _run_encoder(self, run: Run) -> Tensor:
        self._positions.current = self.tensor(run.positions())[None]
        layout = SpanLayout(run.spans, False, self.device)
        return self.model.get_encoder()(input_ids=self.tensor(run.tokens())[None], open_layout=layout)[0]

    def _run_decoder(
        self, tokens: Tensor, positions: Tensor, encoded: Tensor | None, causal: Layout, across: Layout | None
    ) -> Tensor:
        self._positions.current = positions[None]
        inputs: dict[str, Any] = {"input_ids": tokens[None], "position_ids": positions[None]}
        if encoded is not None:
            inputs = {"decoder_input_ids": tokens[None], "encoder_outputs": BaseModelOutput(encoded)}
        with self._head.withheld() as reached:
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
