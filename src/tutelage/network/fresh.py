"""A model whose weights are drawn at random when it is first loaded."""

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.models.auto import modeling_auto

from tutelage.errors import InputError, did_you_mean
from tutelage.network.families import is_encoder, quiet
from tutelage.network.loading import Loader
from tutelage.options import ModelOptions
from tutelage.store.locate import IN_MEMORY, ModelFiles
from tutelage.store.manifest import digest, read_json

_INCIDENTAL = {"_name_or_path", "architectures", "dtype", "transformers_version"}


def read_config(given: Any) -> Any:
    """A copy of a transformers configuration, or the one that a dict or a JSON file describes."""
    where = os.fspath(given) if isinstance(given, str | os.PathLike) else "The configuration"
    given = read_json(Path(given).expanduser()) if isinstance(given, str | os.PathLike) else given
    if isinstance(given, Mapping):
        kind = given.get("model_type")
        if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
            hint = did_you_mean(str(kind), CONFIG_MAPPING.keys()) if kind else ""
            raise InputError(f"{where} needs a model_type that transformers has, such as gpt2 or llama.{hint}")
        try:
            with quiet():
                given = AutoConfig.for_model(**given)
        except Exception as error:  # each configuration checks its fields in its own way
            raise InputError(f"{where} is not valid: {' '.join(str(error).split())[:400]}") from error
    if not isinstance(given, PreTrainedConfig):
        raise InputError(f"{where} must be a transformers configuration or a dict with model_type, not {given!r:.60}.")
    is_decoder = given.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if not is_decoder or given.is_encoder_decoder or is_encoder(given):
        raise InputError(f"Pretraining is for decoder-only models, and {given.model_type} is none. Try gpt2 or llama.")
    return copy.deepcopy(given)


@dataclass(frozen=True)
class _FreshFiles(ModelFiles):
    settings: str = ""

    @property
    def is_classifier(self) -> bool:
        return False

    @cached_property
    def fingerprint(self) -> str:
        return self.settings


class FreshLoader(Loader):
    is_fresh = True

    def __init__(self, config: Any, tokenizer: Any, name: str, options: ModelOptions) -> None:
        self._config, self._tokenizer = copy.deepcopy(config), tokenizer
        self._config.name_or_path = ""
        text = self._config.get_text_config()
        text.vocab_size, text.bos_token_id, text.eos_token_id = (
            len(tokenizer),
            tokenizer.bos_token_id,
            tokenizer.eos_token_id,
        )
        text.pad_token_id = None  # the embedding would never learn that token
        settings = {key: value for key, value in self._config.to_dict().items() if key not in _INCIDENTAL}
        super().__init__(_FreshFiles(name, IN_MEMORY, settings=digest({"config": repr(settings)})), options)

    def _read_config(self) -> Any:
        return self._config

    def tokenizer(self) -> Any:
        return self._tokenizer

    def weights(self, files: ModelFiles, dtype: torch.dtype | str) -> Any:
        if files is not self.files:
            return super().weights(files, dtype)
        with self._reading():
            return self._model_class.from_config(copy.deepcopy(self.config), dtype=torch.float32)
