"""Facts that differ between families of models, read from their configurations."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM
from transformers.models.auto import modeling_auto
from transformers.utils import logging

_ONE_THREAD = threading.RLock()


def auto_class(config: Any) -> Any:
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


def is_t5(config: Any) -> bool:
    return hasattr(config, "relative_attention_num_buckets")


def is_encoder(config: Any) -> bool:
    decodes = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    return config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not decodes


def head_size(config: Any) -> int:
    hidden, heads = getattr(config, "hidden_size", 4096), getattr(config, "num_attention_heads", 1)
    return getattr(config, "head_dim", None) or hidden // heads


def essentials(config: Any, *also_incidental: str) -> dict[str, Any]:
    """The settings that tell one network from another."""
    incidental = {"_name_or_path", "architectures", "dtype", "transformers_version", *also_incidental}
    return {key: value for key, value in config.to_dict().items() if key not in incidental}


def position_limit(config: Any) -> int | None:
    """The most positions that the model has. Relative and recurrent models have no such limit."""
    limits = (getattr(config.get_text_config(), name, None) for name in ("max_position_embeddings", "max_seq_len"))
    limit = None if is_t5(config) else next(filter(None, limits), None)
    starts_after_padding = "roberta" in config.model_type or config.model_type in ("camembert", "longformer", "mpnet")
    return limit - config.pad_token_id - 1 if limit and starts_after_padding else limit


def context_length(config: Any) -> int:
    """The default `max_length`: the limit, else the length that the model was trained at."""
    return position_limit(config) or getattr(config, "n_positions", None) or (512 if is_t5(config) else 4096)


def vocabulary_tables(model: Any) -> list[Any]:
    """The embedding and, unless the model is a classifier, the head."""
    return [table for table in (model.get_input_embeddings(), model.get_output_embeddings()) if table is not None]


def note_if_untied(model: Any) -> None:
    """transformers calls every T5's head tied, and would tie it when saving or growing the vocabulary."""
    untied = len({id(table.weight) for table in vocabulary_tables(model)}) > 1
    if untied and not getattr(model.config, "scale_decoder_outputs", False):
        model.config.tie_word_embeddings = False


@contextmanager
def quiet() -> Iterator[None]:
    """Hold back transformers' progress bars and advice; what matters in them is checked and raised instead.

    One thread at a time: like this, transformers' loading patches globals, and two that overlap leave them patched.
    """
    with _ONE_THREAD:
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()
        hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            logging.set_tqdm_hook(hook)
