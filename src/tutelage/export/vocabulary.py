"""A tokenizer in llama.cpp's terms. It has a fixed list of ways to split text, so the tokenizer must use one."""

import json
import re
from typing import Any

from gguf import GGUFWriter, TokenType
from tokenizers import Tokenizer, normalizers

from tutelage.export.prompts import prompt_text
from tutelage.export.refusal import no_gguf
from tutelage.render import Renderer
from tutelage.render.template import ANSWER, FOLLOW_UP, QUESTION, SYSTEM

_CONTRACTIONS, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?", r"[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
WORD_RULES = {
    "llama-bpe": _CONTRACTIONS + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+" + _SPACES,
    "qwen2": _CONTRACTIONS + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+" + _SPACES,
    "qwen35": _CONTRACTIONS + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+" + _SPACES,
}
_SPLITTERS = {("gpt-2 words",): "gpt-2", ("digits", "gpt-2 words"): "smollm"} | {
    (rule, "bytes"): name for name, rule in WORD_RULES.items()
}
_MARK = "▁"  # SentencePiece's space
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


class Vocabulary:
    """Making one refuses a tokenizer that llama.cpp would not reproduce."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer, self._tokenizer = renderer, renderer.tokenizer
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        self._parts = json.loads(backend.to_str()) if backend else {"model": {}}
        model = self._parts["model"]
        if model.get("type") != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
            raise no_gguf("its tokenizer is neither byte-level BPE nor SentencePiece BPE")
        for token in self._parts["added_tokens"]:
            if token["lstrip"] or token["rstrip"] or token["single_word"]:
                raise no_gguf(f"its token {token['content']!r} depends on the spaces around it")
        chats = ([QUESTION], [SYSTEM, QUESTION, ANSWER, FOLLOW_UP])
        self._prompts = {prompt_text(renderer, chat): renderer.prompt(chat).tokens for chat in chats}
        bos = [self._tokenizer.bos_token_id]
        self.adds_bos = all(ids[:1] == bos for ids in (self._tokenizer.encode("a"), *self._prompts.values()))
        self.splitter = None if model["byte_fallback"] else self._find_splitter()
        self._adds_space = self.splitter is None and self._find_space_prefix()

    def write(self, writer: GGUFWriter, size: int) -> None:
        """With a token for each of the embedding's `size` rows."""
        names = {id_: text for text, id_ in self._tokenizer.get_vocab().items()}
        added = {token["id"]: token["special"] for token in self._parts["added_tokens"]}
        merges = self._parts["model"]["merges"]

        def kind(id_: int) -> TokenType:
            if id_ not in names:
                return TokenType.UNUSED
            if self.splitter is None and _BYTE.fullmatch(names[id_]):
                return TokenType.BYTE
            if added.get(id_):
                return TokenType.CONTROL
            # Gemma lists its runs of spaces as added tokens, though only merges ever make them.
            return TokenType.USER_DEFINED if id_ in added and names[id_].strip(_MARK) else TokenType.NORMAL

        tokens = [names.get(id_, f"[unused {id_}]") for id_ in range(size)]
        writer.add_tokenizer_model("gpt2" if self.splitter else "llama")
        writer.add_tokenizer_pre(self.splitter or "default")
        writer.add_token_list(tokens)
        writer.add_token_types([kind(id_) for id_ in range(size)])
        if self.splitter:  # llama.cpp needs a merge, and no byte is spelt as this one's parts
            writer.add_token_merges([" ".join(pair) for pair in merges or [(_MARK, _MARK)]])
        else:
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
            writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
            writer.add_add_space_prefix(self._adds_space)
        self._write_special_tokens(writer)

    def _write_special_tokens(self, writer: GGUFWriter) -> None:
        stops, tokenizer = self._renderer.stop_ids, self._tokenizer
        adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, id_ in zip(adders, stops, strict=False):
            add(id_)
        writer.add_bos_token_id(stops[0] if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
        if tokenizer.unk_token_id is not None:
            writer.add_unk_token_id(tokenizer.unk_token_id)
        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_eos_token(False)

    def _find_splitter(self) -> str:
        name = _SPLITTERS.get(tuple(map(_splitting, _steps(self._parts["pre_tokenizer"], "pretokenizers"))))
        if name is None or self._parts["model"]["ignore_merges"] != (name == "llama-bpe"):
            raise no_gguf("its tokenizer splits text into words by a rule that is not known to be one of llama.cpp's")
        # Qwen's NFC changes only text with separately typed accents.
        if any(step["type"] != "NFC" for step in _steps(self._parts["normalizer"], "normalizers")):
            raise no_gguf("its tokenizer normalizes text, which llama.cpp does not")
        return name

    def _find_space_prefix(self) -> bool:
        """llama.cpp puts a space at the start and after every control token, or nowhere."""
        steps = _steps(self._parts["normalizer"], "normalizers") + _steps(self._parts["pre_tokenizer"], "pretokenizers")
        if not all(map(_only_marks_spaces, steps)):
            raise no_gguf("its tokenizer changes or splits text before merging, which llama.cpp does not")
        theirs = Tokenizer.from_str(json.dumps(self._parts | {"pre_tokenizer": None}))
        for adds_space in (True, False):
            marking = [normalizers.Prepend(_MARK)] * adds_space + [normalizers.Replace(" ", _MARK)]
            theirs.normalizer = normalizers.Sequence(marking)
            if all(theirs.encode(text, add_special_tokens=False).ids == ids for text, ids in self._prompts.items()):
                return adds_space
        raise no_gguf("llama.cpp would put other spaces around the control tokens of its chat template")


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return [] if part is None else part.get(key, [part])


def _splitting(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "gpt-2 words" if step["use_regex"] else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": rule}}:
            return rule
    return "other"


def _only_marks_spaces(step: dict[str, Any]) -> bool:
    match step:
        case {"type": "Prepend", "prepend": mark} | {"type": "Metaspace", "split": False, "replacement": mark}:
            return mark == _MARK
        case {"type": "Replace", "pattern": {"String": " "}, "content": mark}:
            return mark == _MARK
    return step.get("pattern") == {"String": " "} and step["type"] == "Split"  # Gemma's, once no space is left
