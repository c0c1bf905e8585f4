"""A user's configuration of a new model, checked before any work is spent on it."""

import copy
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto import modeling_auto

from tutelage.errors import InputError, did_you_mean
from tutelage.network.families import head_size, is_encoder, position_limit, quiet


def read_config(given: Any) -> Any:
    """A copy of a transformers configuration, or the one that a dict or a JSON file describes."""
    where = "The configuration"
    if isinstance(given, str | os.PathLike):
        where = os.fspath(given)
        with _checking(where):
            given = json.loads(Path(given).expanduser().read_bytes())
    config = _from_settings(given, where) if isinstance(given, Mapping) else copy.deepcopy(given)
    if not isinstance(config, PreTrainedConfig):
        raise InputError(f"{where} must be a transformers configuration or a dict with model_type, not {given!r:.60}.")
    is_decoder = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if not is_decoder or config.is_encoder_decoder or is_encoder(config):
        raise InputError(f"Pretraining is for decoder-only models, and {config.model_type} is none. Try gpt2 or llama.")
    with _checking(where), torch.device("meta"):
        _check_sizes(config.get_text_config())
        AutoModelForCausalLM.from_config(copy.deepcopy(config))
    return config


def _from_settings(settings: Mapping[str, Any], where: str) -> Any:
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
        hint = did_you_mean(str(kind), CONFIG_MAPPING.keys()) if kind else ""
        raise InputError(f"{where} needs a model_type that transformers has, such as gpt2 or llama.{hint}")
    with _checking(where):
        config, usual = AutoConfig.for_model(**settings), AutoConfig.for_model(kind)
    # transformers keeps any key, and its own files have some that it no longer reads.
    known = {*vars(usual), *usual.attribute_map}
    for name in () if "transformers_version" in settings else settings.keys() - known:
        if meant := get_close_matches(name, known - settings.keys(), 1, 0.85):
            raise InputError(f"{where} sets {name!r}, which {kind} does not read. Did you mean {meant[0]!r}?")
    return config


def _check_sizes(config: Any) -> None:
    """Those that transformers would notice only in the first step."""
    heads = getattr(config, "num_attention_heads", None)
    if isinstance(heads, int) and heads % (getattr(config, "num_key_value_heads", None) or 1):
        raise ValueError("num_key_value_heads must divide num_attention_heads")
    if (rope := getattr(config, "rope_parameters", None)) and heads and rope.get("partial_rotary_factor", 1) == 1:
        width = head_size(config)
        if width % 2:
            raise ValueError(f"rotary positions need heads of an even width, not {width}")
    if getattr(config, "max_position_embeddings", None) == 0 or position_limit(config) == 1:
        raise ValueError("it needs at least 2 positions")


@contextmanager
def _checking(where: str) -> Iterator[None]:
    try:
        with quiet():
            yield
    except Exception as error:  # each architecture fails in its own way
        reason = " ".join(str(error).split())[:400].rstrip(".")
        reason = f"{reason} is not known" if isinstance(error, KeyError) else reason
        raise InputError(f"{where} cannot be used: {reason}. Correct it.") from error
