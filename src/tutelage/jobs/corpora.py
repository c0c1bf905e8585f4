"""The text that a run pretrains and validates on, as tokens in the cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tutelage.data import Corpus, Piece, as_data
from tutelage.errors import InputError
from tutelage.jobs.splits import check_validation_is_optional, held_out_share, validation_of
from tutelage.network.families import context_length, position_limit
from tutelage.options import FinetuneOptions
from tutelage.progress import Progress, counted, say
from tutelage.stages.pretrain import VALIDATED_TOKENS
from tutelage.stages.windows import Windows
from tutelage.store.cache import cached

if TYPE_CHECKING:
    from tutelage.jobs.open_model import OpenModel

USUAL_WINDOW = 1024
_CACHE_VERSION = 1
_FOR_FRESH = ("vocab_type", "vocab_size")


def window_length(config: Any, name: str, given: int | None, usual: int = USUAL_WINDOW) -> int:
    if given and (limit := position_limit(config)) and given > limit:
        raise InputError(f"{name}={given} is beyond the model's {limit} positions. Lower it.")
    return given or min(context_length(config), usual)


def checked_pieces(corpus: Corpus, needs_separator: bool = True) -> Iterator[Piece]:
    pieces = iter(corpus)
    if (first := next(pieces, None)) is None:
        raise InputError(f"{corpus.name} has no text. Check that it was saved whole, and which column text= names.")
    yield first
    yield from pieces
    if needs_separator and corpus.separator and not corpus.has_met_separator:
        raise InputError(
            f"document_separator={corpus.separator!r} is nowhere in {corpus.name}. Mend it or leave it out."
        )


@dataclass
class Corpora:
    train: Corpus
    valid: Corpus | None
    options: FinetuneOptions

    @classmethod
    def of(cls, source: Any, options: FinetuneOptions) -> "Corpora":
        data, separator = as_data(source), options.document_separator
        train, valid = data.part("train"), validation_of(data, options)
        return cls(train.corpus(separator), None if valid is None else valid.corpus(separator), options)

    @cached_property
    def _fingerprints(self) -> dict[str, str | None]:
        return {"data": self.train.fingerprint(), "validation data": self.valid.fingerprint() if self.valid else None}

    def identity(self) -> dict[str, str | None]:
        return self._fingerprints

    def prepare(self, model: "OpenModel") -> int:
        """Check the model, and give the length of a window."""
        options, renderer = self.options, model.renderer
        if not model.loader.is_fresh and (name := next(filter(options.is_changed, _FOR_FRESH), None)):
            raise InputError(f"{name} is for a model from a configuration; this one keeps its tokenizer. Leave it out.")
        seq_len = window_length(model.loader.config, "seq_len", options.seq_len)
        if seq_len <= len(renderer.running_text().prefix):
            raise InputError(f"seq_len={seq_len} leaves no room after the token that opens a window. Raise it.")
        # Plain text teaches no template, so a model without one is still free to learn one later.
        model.keeps_template = renderer.saved_kind != "plain" or "template" in model.files.manifest
        return seq_len

    def windows(self, model: "OpenModel", seq_len: int) -> tuple[Windows, Windows | None]:
        valid = self._windows(self.valid, "validation data", model, seq_len) if self.valid else None
        train = self._windows(self.train, "data", model, seq_len)
        if valid is None and self.options.perform_eval:
            if share := held_out_share(len(train), max(1, VALIDATED_TOKENS // train.width)):
                train, valid = train.split(round(share * len(train)))
            else:
                check_validation_is_optional(self.options)
        self._sizes = len(train.tokens), len(valid.tokens) if valid else 0
        return train, valid

    def description(self) -> dict[str, Any]:
        sizes = dict(zip(("train_tokens", "validation_tokens"), self._sizes, strict=True))
        return {"name": self.train.name, "fields": self.train.fields, **sizes}

    def summary(self) -> str:
        train, valid = self._sizes
        held = f"with {valid:,} {'held out ' * (self.valid is None)}for validation" if valid else "without validation"
        return f"Training on {counted(train, 'token')}, {held}."

    def _windows(self, corpus: Corpus, role: str, model: "OpenModel", seq_len: int) -> Windows:
        tokenizer, text = model.renderer.tokenizer, model.renderer.running_text()
        kind = np.uint16 if len(tokenizer) <= 2**16 else np.uint32

        def write(path: Path) -> None:
            end, spelt_end, spelt_at = np.array([text.end], kind).tobytes(), tokenizer.eos_token, None
            with path.open("wb") as file, Progress(f"Tokenizing {corpus.name}, MB", None) as progress:
                size = 0
                for piece, ids in text.encode(checked_pieces(corpus, corpus is self.train)):
                    if piece.opens and file.tell():
                        file.write(end)
                    file.write(np.array(ids, kind).data)
                    spelt_at = spelt_at or (spelt_end and spelt_end in piece.text and piece.where)
                    megabytes, size = divmod(size + len(piece.text), 10**6)
                    progress.advance(megabytes)
                file.write(end)
            if spelt_at:
                say(f"{spelt_at} spells out {spelt_end}, which is read as text. It can be the document_separator.")

        key = {"version": _CACHE_VERSION, "corpus": self._fingerprints[role], "tokenizer": text.identity()}
        return Windows(np.memmap(cached("tokens", key, write), kind, "r"), text, seq_len)
