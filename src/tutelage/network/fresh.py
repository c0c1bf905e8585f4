"""A model whose weights are drawn at random when it is first loaded."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from tutelage.network.families import essentials
from tutelage.network.loading import Loader
from tutelage.options import ModelOptions
from tutelage.store.locate import IN_MEMORY, ModelFiles
from tutelage.store.manifest import digest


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
        settings = essentials(self._config)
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
