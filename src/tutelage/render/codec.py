"""Text to token ids and back, keeping control tokens in users' text as text."""

import hashlib
import json
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any

from tutelage.errors import InputError

# Put inside a control token, it keeps the token from being recognized. Being half a surrogate pair, it is in no
# valid text.
BREAK = "\udbfe"
# These never end a turn, and data often spells them out in order to get the real tokens.
MARKUP = re.compile(r"</?(think|tool_call|tool_response)>")
CACHED_CHARACTERS = 1 << 20


class Codec:
    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        self._backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        self.is_by_words = type(getattr(self._backend, "model", None)).__name__ == "WordLevel"
        self._anchor = "" if self.is_by_words else "0"  # few others join a digit to what follows it
        added = tokenizer.added_tokens_decoder
        self.special_ids = {id_ for id_, token in added.items() if token.special} | set(tokenizer.all_special_ids)
        self.controls: dict[str, int] = {
            token.content: id_
            for id_, token in added.items()
            if id_ in self.special_ids or (token.content in template and token.content.strip())
        }
        self.control_pattern = _any_of(list(self.controls))
        self._protected = _any_of([text for text in self.controls if len(text) > 1 and not MARKUP.fullmatch(text)])
        self._longest_control = max(map(len, self.controls), default=0)
        self._encode_anchor = lru_cache(maxsize=1024)(self._encode)
        self._turns: dict[str, list[int]] = {}
        self._cached_characters = 0

        # What the tokenizer puts around any text, such as a BOS before it.
        bare, wrapped = self._encode("a"), self._encode("a", add_special_tokens=True)
        start = next((i for i in range(len(wrapped)) if wrapped[i : i + len(bare)] == bare), 0)
        self.usual_prefix, self.usual_suffix = wrapped[:start], wrapped[start + len(bare) :]

    def protect(self, text: str) -> str:
        """Break every control token in a user's text."""
        count = 1
        while count:  # Tokens can overlap.
            text, count = self._protected.subn(_broken, text)
        return text

    def encode(self, text: str) -> list[int]:
        if BREAK not in text:
            return self._encode(text)
        before, *pieces = text.split(BREAK)
        ids = self._encode(before)
        for piece in pieces:
            ids += self._continue(before[-1:], piece)
            before = piece
        return ids

    def encode_pieces(self, pieces: Sequence[tuple[str, bool]]) -> list[list[int] | None]:
        """Users' texts in parallel, each with whether it opens a document. None where `encode_piece` has to do it."""
        if self._backend is None:
            return [None] * len(pieces)
        self._reset_backend()
        try:
            texts = [text if opens else self._anchor + text for text, opens in pieces]
            found = [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        except (TypeError, UnicodeEncodeError):
            return [None] * len(pieces)
        controls = self.special_ids
        if self.is_by_words:  # there, "<unk>" in a corpus stands for a rare word
            controls = controls - {self._tokenizer.unk_token_id}
        anchors = ([] if opens else self._encode_anchor(self._anchor) for _, opens in pieces)
        return [
            ids[len(anchor) :] if ids[: len(anchor)] == anchor and controls.isdisjoint(ids) else None
            for ids, anchor in zip(found, anchors, strict=True)
        ]

    def encode_piece(self, text: str, opens: bool) -> list[int]:
        return self.encode(self.protect(text)) if opens else self._continue(self._anchor, self.protect(text))

    def with_usual_tokens(self, ids: list[int]) -> list[int]:
        """Add what the tokenizer puts around any text, unless it is there already."""
        prefix, suffix = self.usual_prefix, self.usual_suffix
        ids = ids if ids[: len(prefix)] == prefix else prefix + ids
        return ids + suffix if suffix and ids[-len(suffix) :] != suffix else ids

    def encode_chat(self, text: str, end: str) -> list[int]:
        """Like `encode`, but a turn that was seen lately is not encoded again. Turns close with the token `end`."""
        if self.controls.get(end) not in self._encode_anchor(f"a{end}a"):
            return self.encode(text)
        ids: list[int] = []
        turns = text.split(end)
        for index, turn in enumerate(turns):
            # The end tokens on both sides go along, as they can affect the spaces next to them.
            turn = (end if index else "") + turn + (end if index + 1 < len(turns) else "")
            if (known := self._turns.get(turn)) is None:
                if self._cached_characters > CACHED_CHARACTERS:
                    self._turns, self._cached_characters = {}, 0
                self._turns[turn] = known = self.encode(turn)
                self._cached_characters += len(turn)
            ids += known[1:] if index else known
        return ids

    def encode_after(self, before: str, text: str) -> list[int]:
        """Encode `text` as what follows `before`, whose tokens are already fixed."""
        last = max(self.control_pattern.finditer(before[-self._longest_control :]), key=re.Match.end, default=None)
        ends_with_control = last is not None and last.end() == len(last.string)
        return self._continue(last[0] if last and ends_with_control else before[-1:], text)

    def decode(self, ids: Sequence[int], *, continues: bool = False) -> str:
        """With `continues`, keep the leading space that SentencePiece drops at the start of a text."""
        if continues:
            anchor = self._encode_anchor("a")
            return self.decode([*anchor, *ids])[len(self.decode(anchor)) :]
        if self._backend is not None:
            text = self._backend.decode(list(ids), skip_special_tokens=False)
            if "\ufffd" in text and self._bytes:
                return self._backend.decode(self._with_valid_bytes(ids), skip_special_tokens=False)
            return text
        return self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def token_starts(self, text: str) -> list[int]:
        """The position in `text` of each of its tokens; an estimate where the tokenizer does not tell."""
        if self._backend is not None:
            return [start for start, _ in self._backend.encode(text, add_special_tokens=False).offsets]
        count = len(self._encode(text))
        return [index * len(text) // count for index in range(count)]

    def fingerprint(self) -> str:
        if self._backend is None:
            content = json.dumps(self._tokenizer.get_vocab(), sort_keys=True)
        else:
            self._reset_backend()
            content = self._backend.to_str()
        return hashlib.sha256(content.encode()).hexdigest()

    @cached_property
    def _bytes(self) -> dict[int, int]:
        """The byte that each of SentencePiece's fallback tokens stands for."""
        ids = [self._backend.token_to_id(f"<0x{byte:02X}>") for byte in range(256)]
        return {id_: byte for byte, id_ in enumerate(ids) if id_ is not None}

    def _with_valid_bytes(self, ids: Sequence[int]) -> list[int]:
        # One stray byte would make the decoder replace the whole run of bytes, with its sound characters.
        id_of = {byte: id_ for id_, byte in self._bytes.items()}
        valid: list[int] = []
        for are_bytes, group in groupby(ids, self._bytes.__contains__):
            run = list(group)
            mended = bytes(map(self._bytes.__getitem__, run)).decode(errors="replace").encode() if are_bytes else b""
            valid += [id_of[byte] for byte in mended] if mended and id_of.keys() >= set(mended) else run
        return valid

    def _continue(self, last: str, text: str) -> list[int]:
        # On its own, text would get SentencePiece's leading space. So it is encoded behind an anchor: what really
        # precedes it or, if the two merge into one token, something else.
        for anchor in (last.replace(BREAK, ""), "0", "\n", "|"):
            anchor_ids, ids = self._encode_anchor(anchor), self.encode(anchor + text)
            if ids[: len(anchor_ids)] == anchor_ids:
                return ids[len(anchor_ids) :]
        return self.encode(text)

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if self._backend is None:
            return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        self._reset_backend()
        try:
            return self._backend.encode(text, add_special_tokens=add_special_tokens).ids
        except (TypeError, UnicodeEncodeError):
            raise InputError("The text is not valid Unicode: it holds half of a surrogate pair.") from None

    def _reset_backend(self) -> None:
        # transformers leaves the options of its latest call on the backend.
        if self._backend.truncation or self._backend.padding or self._backend.encode_special_tokens:
            self._backend.no_truncation()
            self._backend.no_padding()
            self._backend.encode_special_tokens = False


def add_tokens(tokenizer: Any, tokens: Sequence[str]) -> list[int]:
    """Make `tokens` special, and return the ids of those that are new to the vocabulary."""
    from tokenizers import AddedToken

    size, added = len(tokenizer), tokenizer.get_added_vocab()
    if missing := [AddedToken(text, special=True, normalized=False) for text in tokens if text not in added]:
        tokenizer.add_tokens(missing, special_tokens=True)
    return list(range(size, len(tokenizer)))


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the start that two texts or runs of tokens have in common."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))


def _any_of(texts: Sequence[str]) -> re.Pattern[str]:
    """A pattern for the longest of `texts` at a position."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _broken(match: re.Match[str]) -> str:
    # Where punctuation meets a letter, most tokenizers start a new token anyway.
    token = match[0]
    at = next((index for index in range(1, len(token)) if token[index].isalnum()), 1)
    return token[:at] + BREAK + token[at:]
