"""Sequence classifiers, which give an answer its score. They load in plain transformers, and agree with it."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification
from transformers.models.auto import modeling_auto

from tutelage.errors import InputError
from tutelage.network.adapters import Adapter, whole_weights
from tutelage.network.attention.interface import Layout
from tutelage.network.attention.spans import SpanLayout
from tutelage.network.base import Network
from tutelage.network.encoders import PackedEncoder, is_like_bert
from tutelage.network.families import is_encoder
from tutelage.network.forest import Branch, Forest
from tutelage.network.loading import Loader
from tutelage.network.packed import PackedNetwork
from tutelage.network.plain import PlainNetwork, rope_depends_on_length
from tutelage.options import ModelOptions
from tutelage.store.locate import ModelFiles


class PackedClassifier(PackedNetwork):
    """A decoder, whose answers to one prompt share it."""

    def outputs(self, branches: Sequence[Branch]) -> Tensor:
        forest, pad = Forest(branches), self.model.config.get_text_config().pad_token_id
        # transformers reads the last token that is not its padding, which may also be the end token.
        read = (np.flatnonzero(branch.tokens != pad).max(initial=0) for branch in branches)
        last = [path[at] for path, at in zip(forest.paths, read, strict=True)]
        causal = SpanLayout(forest.decoder.spans, True, self.device)
        with self.arithmetic():
            return self.model.score(self.states_at(np.array(last), forest.decoder, None, causal, None)).float()

    def states(
        self, tokens: Tensor, positions: Tensor, encoded: Tensor | None, causal: Layout, across: Layout | None
    ) -> Tensor:
        self._positions.current = positions[None]
        inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
        return self.model.base_model(**inputs, use_cache=False, causal_layout=causal)[0][0]


class PaddedClassifier(PlainNetwork):
    """Models that read both ways have no prefix to share. A branch's `scored` tokens are BERT's second segment."""

    extra_bytes_per_token = Network.extra_bytes_per_token

    def outputs(self, branches: Sequence[Branch]) -> Tensor:
        pad = self.model.config.get_text_config().pad_token_id
        if len(branches) > 1 and (pad is None or rope_depends_on_length(self.model.config)):
            return torch.cat([self.outputs([branch]) for branch in branches])
        inputs = self.inputs(branches, "right")
        inputs["input_ids"].masked_fill_(inputs["attention_mask"] == 0, pad or 0)
        if any(len(branch.scored) for branch in branches):
            inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
            for types, branch in zip(inputs["token_type_ids"], branches, strict=True):
                types[self.tensor(branch.scored)] = 1
        # A layer that is run again for the backward pass would find its own keys in a cache.
        uncached = {"use_cache": False} if "use_cache" in signature(self.model.forward).parameters else {}
        with self.arithmetic():
            return self.model(**inputs, **uncached).logits.float()

    def trial_branch(self, length: int) -> Branch:
        end = getattr(self.model.config, "eos_token_id", None)  # where T5 and BART read their result
        return Branch(np.append(np.arange(length - 1) + 3, end if isinstance(end, int) else 3))


class ClassifierLoader(Loader):
    def __init__(self, files: ModelFiles, options: ModelOptions, *, training: bool) -> None:
        """To train, the model gets one output, and a new head unless it has such a one."""
        self._training, self._fresh = training, set[str]()
        super().__init__(files, options)
        self._stored = whole_weights(files) if files.is_adapter and files.is_classifier else {}
        labels = min(map(len, self._stored.values()), default=1 if training else self.config.num_labels)
        if training and labels > 1:
            raise InputError(f"{files.location} is an adapter with several labels. Start from its base model.")
        if labels != self.config.num_labels:
            self.config.problem_type, self.config.num_labels = None, labels

    @property
    def task_type(self) -> str:
        return "SEQ_CLS"

    @property
    def is_decoder(self) -> bool:
        return not self.config.is_encoder_decoder and not is_encoder(self.config)

    @cached_property
    def why_unpackable(self) -> str | None:
        return super().why_unpackable if self.is_decoder else None

    def head_modules(self, model: Any) -> list[str]:
        outside = [name for name, child in model.named_children() if child is not model.base_model]
        lacking = {key.rpartition(".")[0] for key in self._fresh if key.partition(".")[0] not in outside}
        return [
            name for name in (*outside, *sorted(lacking)) if any(True for _ in model.get_submodule(name).parameters())
        ]

    def _check_kind(self) -> None:
        location, kind = self.files.location, self.config.model_type
        if not self._training and not self.files.is_classifier:
            raise self._untrained()
        if kind not in modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES and not self.files.is_classifier:
            raise InputError(f"transformers has no classifier for {location} ({kind}). Choose another model.")

    def _untrained(self) -> InputError:
        return InputError(
            f"{self.files.location} has no trained head, so its scores would be random. "
            "Train one with stage='reward', or choose a sequence classifier."
        )

    @property
    def _model_class(self) -> Any:
        return AutoModelForSequenceClassification

    def _load_settings(self) -> dict[str, Any]:
        return {"config": copy.deepcopy(self.config), "ignore_mismatched_sizes": True}

    def _check_complete(self, files: ModelFiles, report: dict[str, Any]) -> None:
        self._fresh |= {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        if not self._training and self._fresh - self._stored.keys():
            raise self._untrained()

    def _merged(self, model: Any, vocabulary_size: int) -> tuple[Any, Adapter]:
        if self.files.is_classifier:
            return super()._merged(model, vocabulary_size)
        if self._is_in_4_bits:
            raise InputError("qlora cannot make a reward model from an adapter that writes. Use algo='lora'.")
        # An adapter that was trained to write fits the language model, whose layers may go by other names here.
        writer, adapter = Loader(self.files, self.options)._model(vocabulary_size, True, 0)
        assert adapter
        prefix = f"{model.base_model_prefix}." if writer.base_model is writer else ""
        model.load_state_dict({prefix + name: value for name, value in writer.state_dict().items()}, strict=False)
        return model, replace(adapter, factors={prefix + name: pair for name, pair in adapter.factors.items()})

    def _network_class(self, model: Any, padded: bool) -> type[Network]:
        if is_like_bert(model) and not padded:
            return PackedEncoder
        return PackedClassifier if self.is_decoder and hasattr(model, "score") and not padded else PaddedClassifier
