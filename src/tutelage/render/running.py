"""Documents as tokens, with no template."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from tutelage.errors import located
from tutelage.render.codec import Codec

Piece = TypeVar("Piece", bound=tuple[str, str, bool])  # a text, where it is, and whether it opens a document
_BATCH_CHARACTERS, _BATCH_PIECES = 1 << 21, 4096


class RunningText:
    def __init__(self, codec: Codec, bos: int | None, end: int) -> None:
        self._codec, self.end = codec, end
        self.keeps_spaces = not codec.is_by_words
        self.prefix = codec.usual_prefix  # what the model expects before any text
        self.start = self.prefix or [end if bos is None else bos]  # from which a document's first token is predicted

    def identity(self) -> list[str | int]:
        return [self._codec.fingerprint(), self.end]

    def decode(self, ids: list[int]) -> str:
        return self._codec.decode([token for token in ids if token != self.end], continues=True)

    def encode(self, pieces: Iterable[Piece]) -> Iterator[tuple[Piece, list[int]]]:
        for batch in _batches(pieces):
            found = self._codec.encode_pieces([(text, opens) for text, _, opens in batch])
            for piece, ids in zip(batch, found, strict=True):
                if ids is None:
                    with located(piece[1]):
                        ids = self._codec.encode_piece(piece[0], piece[2])
                yield piece, ids


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece[0])
        if size >= _BATCH_CHARACTERS or len(batch) >= _BATCH_PIECES:
            yield batch
            batch, size = [], 0
    yield batch
