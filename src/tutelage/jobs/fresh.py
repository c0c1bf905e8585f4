"""A model that is only a configuration gets its vocabulary from the corpus that it is about to learn."""

import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from tutelage.errors import InputError, did_you_mean
from tutelage.jobs.corpora import Corpora, checked_pieces, window_length
from tutelage.jobs.open_model import OpenModel
from tutelage.network.families import quiet
from tutelage.network.fresh import FreshLoader
from tutelage.options import FinetuneOptions, ModelOptions
from tutelage.progress import say
from tutelage.render.vocabularies import TRAINED, check_size, train_tokenizer
from tutelage.store.cache import cached
from tutelage.store.locate import locate

_CACHE_VERSION = 1


def open_fresh(config: Any, name: str, corpora: Corpora, setup: ModelOptions) -> OpenModel:
    options = corpora.options
    if options.lora:
        raise InputError(f"{name} has no trained weights for an adapter to rest on. Leave algo out.")
    window_length(config, "seq_len", options.seq_len)
    kind = options.vocab_type or TRAINED[0]
    if kind in TRAINED:
        tokenizer = _trained(kind, options.vocab_size or config.get_text_config().vocab_size, corpora)
    else:
        tokenizer = _existing(kind, options, setup)
    _check_loads_again(tokenizer, config, kind, setup)
    return OpenModel(FreshLoader(config, tokenizer, name, setup))


def _check_loads_again(tokenizer: Any, config: Any, kind: str, setup: ModelOptions) -> None:
    """For a few architectures, AutoTokenizer puts a class of its own choice around whatever vocabulary was saved."""
    with tempfile.TemporaryDirectory() as folder, quiet():
        tokenizer.save_pretrained(folder)
        again = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=setup.trust_remote_code)
    if type(again) is not type(tokenizer) and not isinstance(tokenizer, type(again)):
        raise InputError(
            f"transformers reads every {config.model_type} model with {type(again).__name__}, which would split text "
            f"otherwise than {kind}. Set vocab_type to a model of that family, or choose another, such as llama."
        )


def _trained(kind: str, size: int, corpora: Corpora) -> Any:
    check_size(kind, size)

    def write(folder: Path) -> None:
        say(f"Training a {kind} tokenizer of up to {size:,} tokens.")
        train_tokenizer(kind, size, (piece.text for piece in checked_pieces(corpora.train))).save_pretrained(folder)

    key = {"version": _CACHE_VERSION, "corpus": corpora.identity()["data"], "kind": kind, "size": size}
    return AutoTokenizer.from_pretrained(cached("tokenizers", key, write))


def _existing(name: str, options: FinetuneOptions, setup: ModelOptions) -> Any:
    try:
        is_folder = Path(name, "tokenizer_config.json").expanduser().is_file()
        location = Path(name).expanduser() if is_folder else locate(name).location
        with quiet():
            tokenizer = AutoTokenizer.from_pretrained(location, trust_remote_code=setup.trust_remote_code)
    except (InputError, OSError, ValueError) as error:
        raise InputError(
            f"vocab_type must be {', '.join(TRAINED)}, or a model or folder with a tokenizer."
            f"{did_you_mean(name, TRAINED) or f' {error}'}"
        ) from None
    if tokenizer.eos_token is None:
        raise InputError(f"{name} has no tokenizer with a token to end a document. Choose another vocab_type.")
    if options.vocab_size and options.vocab_size < len(tokenizer):
        raise InputError(f"The tokenizer {name} has {len(tokenizer):,} tokens, over vocab_size. Leave that out.")
    return tokenizer
