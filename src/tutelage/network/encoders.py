"""BERT's family as classifiers, on one flat run of tokens. Their heads read each text's first token alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tutelage.network.attention.spans import SpanLayout
from tutelage.network.forest import Branch, Run
from tutelage.network.packed import PackedNetwork

# The step that ends a layer's attention. After the last layer's, no token sees another.
_AFTER_ATTENTION = {"distilbert": "transformer.layer.{}.sa_layer_norm"} | dict.fromkeys(
    ("bert", "roberta", "xlm-roberta", "camembert"), "encoder.layer.{}.attention.output.LayerNorm"
)


def is_like_bert(model: Any) -> bool:
    config, is_transformers_own = model.config, type(model).__module__.startswith("transformers.")
    is_usual = not getattr(config, "is_decoder", False) and not config.chunk_size_feed_forward
    return config.model_type in _AFTER_ATTENTION and is_transformers_own and is_usual


class PackedEncoder(PackedNetwork):
    """A branch's `scored` tokens are BERT's second segment."""

    def __init__(self, model: Any, dtype: torch.dtype, device: torch.device | None = None) -> None:
        super().__init__(model, dtype, device)
        self._firsts = torch.empty(0)  # kept, since a recomputed layer asks again in the backward pass
        last = _AFTER_ATTENTION[model.config.model_type].format(model.config.num_hidden_layers - 1)
        model.base_model.get_submodule(last).register_forward_hook(lambda _, __, states: states[0, self._firsts, None])

    def footprint(self, branches: Sequence[Branch]) -> int:
        return sum(len(branch.tokens) for branch in branches)

    def outputs(self, branches: Sequence[Branch]) -> Tensor:
        run, embeddings = Run(), self.model.base_model.embeddings
        paths = [run.add(branch.tokens, branch.tokens[:0]) for branch in branches]
        self._firsts = self.tensor(np.array([path[0] for path in paths]))
        tokens = self.tensor(run.tokens())[None]
        inputs = {"input_ids": tokens, "position_ids": self.tensor(run.positions())[None]}
        if count := getattr(
            embeddings, "create_position_ids_from_input_ids", None
        ):  # RoBERTa's start after its padding
            texts = tokens.split(list(map(len, paths)), 1)
            inputs["position_ids"] = torch.cat([count(text, embeddings.padding_idx) for text in texts], 1)
        if hasattr(embeddings, "token_type_embeddings"):
            seconds = np.concatenate([path[branch.scored] for path, branch in zip(paths, branches, strict=True)])
            inputs["token_type_ids"] = torch.zeros_like(tokens).index_fill_(1, self.tensor(seconds), 1)
        with self.arithmetic():
            return self.model(**inputs, open_layout=SpanLayout(run.spans, False, self.device)).logits.float()

    def trial_branch(self, length: int) -> Branch:
        return Branch(super().trial_branch(length).tokens)
