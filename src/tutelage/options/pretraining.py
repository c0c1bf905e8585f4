from typing import Literal

from pydantic import Field

from tutelage.options.base import Options

TAKEN_BY = {
    **dict.fromkeys(["vocab_type", "vocab_size", "seq_len", "iterator_roll", "document_separator"], ("pretrain",)),
    **dict.fromkeys(["qat", "qat_start", "mixed_qat"], ("pretrain", "sft")),
}


class CorpusOptions(Options):
    document_separator: str | None = Field(None, min_length=1, max_length=1000)
    """The text between documents, such as a blank line. Without it, a text file or a row is one document."""


class PretrainingOptions(CorpusOptions):
    vocab_type: str | None = None
    """A new model's tokenizer: gpt2 (the default), bbpe or word to train one, or the name of a model that has one."""
    vocab_size: int | None = Field(None, ge=1, le=2**24)
    """The most tokens in a new tokenizer. By default the configuration's."""
    seq_len: int | None = Field(None, ge=1)
    """Tokens in a window of the corpus. By default the model's context, up to 1,024."""
    iterator_roll: bool = True
    """Cut the windows at a new offset in each epoch."""
    qat: Literal["int8", "int4"] | None = None
    """Train the weights as the engine quantizes them for this precision."""
    qat_start: float = Field(0.0, ge=0, lt=1)
    """The share of the steps that are taken before qat begins."""
    mixed_qat: bool = False
    """Train on 0.8 of the float loss and 0.2 of the quantized one. Without qat, that is int8's."""

    @property
    def quantized_for(self) -> str | None:
        return self.qat or ("int8" if self.mixed_qat else None)
