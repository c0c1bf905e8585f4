"""The padded path through the model's own attention, for architectures that a forest would get wrong."""

import math
from collections.abc import Sequence
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from tutelage.network.base import Chooser, Network
from tutelage.network.families import position_limit
from tutelage.network.forest import Branch, Ids


def rope_depends_on_length(config: Any) -> bool:
    """LongRoPE rotates every row by the longest row's length. Dynamic RoPE does so only past the context."""
    return "longrope" in str(getattr(config.get_text_config(), "rope_parameters", ""))


class PlainNetwork(Network):
    @property
    def widest_batch(self) -> float:
        # A decoder that cannot be told its positions, such as a recurrent one, would read the padding before a prompt.
        config = self.model.config
        can_pad = config.is_encoder_decoder or "position_ids" in signature(self.model.forward).parameters
        if not can_pad or rope_depends_on_length(config):
            return 0
        return position_limit(config) or math.inf  # finished rows go on taking positions

    def extra_bytes_per_token(self, length: int) -> int:
        # What such a model does around its head is not known, so it computes every position's logits itself.
        return super().extra_bytes_per_token(length) + 12 * self.vocabulary_size

    def footprint(self, branches: Sequence[Branch]) -> int:
        sources = [len(branch.source) for branch in branches if branch.source is not None]
        return len(branches) * (max(len(branch.tokens) for branch in branches) + max(sources, default=0))

    def packing_order(self, branch: Branch) -> tuple[Any, ...]:
        return (self.footprint([branch]),)

    def logprobs(self, branches: Sequence[Branch]) -> Tensor:
        if len(branches) > 1 and rope_depends_on_length(self.model.config):
            return torch.cat([self.logprobs([branch]) for branch in branches])
        rows = np.repeat(np.arange(len(branches)), [len(branch.scored) for branch in branches])
        columns = np.concatenate([branch.scored - 1 for branch in branches])
        with self.arithmetic():
            logits = self.model(**self._inputs(branches, "right"), use_cache=False).logits
        logits = logits[self.tensor(rows), self.tensor(columns)].float()
        return -functional.cross_entropy(logits, self.targets(branches), reduction="none")

    @torch.no_grad()
    def decode(self, prompts: Sequence[Branch], choose: Chooser, most_tokens: int) -> None:
        running = torch.arange(len(prompts), device=self.device)

        def force_choice(_: Tensor, logits: Tensor) -> Tensor:
            nonlocal running
            tokens, going_on = choose(logits[running])
            forced = torch.zeros_like(logits)
            forced[running, tokens] = 1
            running = running[going_on]
            return forced

        def all_ended(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.full((len(tokens),), not len(running), device=self.device)

        inputs = self._inputs(prompts, "left")
        start = int(prompts[0].tokens[0]) if prompts[0].source is not None else None
        own = self.model.generation_config  # its penalties and minimum lengths must not apply
        self.model.generation_config = GenerationConfig(max_new_tokens=most_tokens, decoder_start_token_id=start)
        try:
            with self.arithmetic():
                self.model.generate(**inputs, logits_processor=[force_choice], stopping_criteria=[all_ended])
        finally:
            self.model.generation_config = own

    def _inputs(self, branches: Sequence[Branch], side: str) -> dict[str, Tensor]:
        tokens, mask = self._padded([branch.tokens for branch in branches], side)
        sources = [branch.source for branch in branches if branch.source is not None]
        if not sources:
            return {"input_ids": tokens, "attention_mask": mask}
        source, source_mask = self._padded(sources, "right")
        return {"input_ids": source, "attention_mask": source_mask, "decoder_input_ids": tokens}

    def _padded(self, rows: Sequence[Ids], side: str) -> tuple[Tensor, Tensor]:
        tokens = pad_sequence([self.tensor(row) for row in rows], batch_first=True, padding_value=-1, padding_side=side)
        return tokens.clamp(min=0), (tokens >= 0).long()
