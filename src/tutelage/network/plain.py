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
from transformers.modeling_outputs import BaseModelOutput

from tutelage.network.base import Network, Reading
from tutelage.network.families import position_limit, quiet
from tutelage.network.forest import Branch, Ids, predicting
from tutelage.network.head import logprobs_of


def rope_depends_on_length(config: Any) -> bool:
    """LongRoPE rotates every row by the longest row's length. Dynamic RoPE does so only past the context."""
    return "longrope" in str(getattr(config.get_text_config(), "rope_parameters", ""))


class PlainNetwork(Network):
    @property
    def widest_batch(self) -> float:
        """The most tokens, in the longest prompt and the longest answer together, that rows can be decoded over."""
        # A decoder that cannot be told its positions, such as a recurrent one, would read the padding before a prompt.
        config = self.model.config
        can_pad = config.is_encoder_decoder or "position_ids" in signature(self.model.forward).parameters
        if not can_pad or rope_depends_on_length(config):
            return 0
        return position_limit(config) or math.inf  # some models size their masks by it

    def extra_bytes_per_token(self, length: int) -> int:
        # What such a model does around its head is not known, so it computes every position's logits itself.
        return super().extra_bytes_per_token(length) + 12 * self.vocabulary_size

    def footprint(self, branches: Sequence[Branch]) -> int:
        sources = [len(branch.source) for branch in branches if branch.source is not None]
        return len(branches) * (max(len(branch.tokens) for branch in branches) + max(sources, default=0))

    def packing_order(self, branch: Branch) -> tuple[Any, ...]:
        return (self.footprint([branch]),)

    def read(self, branches: Sequence[Branch], temperature: float = 1.0) -> Reading:
        if len(branches) > 1 and rope_depends_on_length(self.model.config):
            return Reading(*map(torch.cat, zip(*(self.read([each], temperature) for each in branches), strict=True)))
        rows = np.repeat(np.arange(len(branches)), [len(branch.scored) for branch in branches])
        at = self.tensor(rows), self.tensor(np.concatenate([branch.scored - 1 for branch in branches]))
        reached: list[Tensor] = []
        head = self.model.get_output_embeddings()
        with self.arithmetic(), head.register_forward_pre_hook(lambda _, inputs: reached.extend(inputs)):
            logits = self.model(**self.inputs(predicting(branches), "right"), use_cache=False).logits
        return Reading(logprobs_of(logits[at].float(), self.targets(branches), temperature), reached[0][at])

    def inputs(self, branches: Sequence[Branch], side: str) -> dict[str, Tensor]:
        tokens, mask = self._padded([branch.tokens for branch in branches], side)
        sources = [branch.source for branch in branches if branch.source is not None]
        if not sources:
            return {"input_ids": tokens, "attention_mask": mask}
        source, source_mask = self._padded(sources, "right")
        return {"input_ids": source, "attention_mask": source_mask, "decoder_input_ids": tokens}

    def _padded(self, rows: Sequence[Ids], side: str) -> tuple[Tensor, Tensor]:
        tokens = pad_sequence([self.tensor(row) for row in rows], batch_first=True, padding_value=-1, padding_side=side)
        return tokens.clamp(min=0), (tokens >= 0).long()


class PaddedRows:
    """Prompts that transformers' `generate` takes a step further at each call, so that the caller picks the tokens."""

    def __init__(self, network: PlainNetwork, prompts: Sequence[Branch]) -> None:
        self._network, self._inputs = network, network.inputs(prompts, "left")
        self._names = "input_ids", "attention_mask"
        self._state: dict[str, Any] = {}
        self._settings = GenerationConfig(max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
        if prompts[0].source is not None:
            self._names = "decoder_input_ids", "decoder_attention_mask"
            self._inputs[self._names[1]] = torch.ones_like(self._inputs[self._names[0]])
            self._settings.decoder_start_token_id = int(prompts[0].tokens[0])

    def logits(self) -> Tensor:
        model, inputs = self._network.model, self._inputs
        own, model.generation_config = model.generation_config, self._settings  # its own settings must not apply
        try:
            with self._network.arithmetic(), quiet():
                if model.config.is_encoder_decoder:
                    if "input_ids" in inputs:
                        inputs["encoded"] = model.get_encoder()(inputs.pop("input_ids"), inputs["attention_mask"])[0]
                    self._state["encoder_outputs"] = BaseModelOutput(inputs["encoded"])
                result = model.generate(**{name: inputs[name] for name in inputs.keys() - {"encoded"}}, **self._state)
        finally:
            model.generation_config = own
        self._state["cache"] = result.cache
        return result.logits[0]

    def extend(self, rows: list[int], tokens: list[int]) -> None:
        """Go on with `rows`, which may repeat, each by its token."""
        inputs, (ids, mask) = self._inputs, self._names
        if rows != list(range(len(inputs[ids]))):
            chosen = torch.tensor(rows, device=self._network.device)
            inputs.update({name: tensor[chosen] for name, tensor in inputs.items()})
            if hasattr(self._state["cache"], "reorder_cache"):
                self._state["cache"].reorder_cache(chosen)
            else:
                self._state["cache"] = None
        inputs[ids] = torch.cat([inputs[ids], inputs[ids].new_tensor(tokens)[:, None]], 1)
        inputs[mask] = functional.pad(inputs[mask], (0, 1), value=1)
