"""Drawing the next token of each row, without sorting the vocabulary."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tutelage.options import GenerateOptions

_BLOCK = 256


def likeliest(logits: Tensor) -> Tensor:
    # On a CPU, NumPy's is several times faster than torch's.
    return torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)


def sample(logits: Tensor, randoms: Sequence[np.random.Generator], options: GenerateOptions) -> Tensor:
    """Each row draws from its own generator, so its sample does not depend on its neighbours. `logits` are used up.

    A token is within top_p if the likelier ones together fall short of it. One that is not is drawn again from those
    likelier ones alone, which on average halves the excess each time.
    """
    logits.sub_(logits.amax(1, keepdim=True)).div_(max(options.temperature, 1e-20))
    if options.top_k and options.top_k < logits.shape[1]:
        logits.masked_fill_(logits < logits.topk(options.top_k, sorted=False).values.amin(1, keepdim=True), -torch.inf)
    weights = logits.softmax(1)
    if options.min_p:
        weights.masked_fill_(weights < options.min_p * weights.amax(1, keepdim=True), 0)

    rows = torch.arange(len(weights), device=weights.device)
    tokens = torch.empty_like(rows)
    while len(rows):
        uniform = torch.tensor(np.array([randoms[row].random(2, np.float32) for row in rows.tolist()]))
        tokens[rows] = drawn = _draw(weights, uniform.to(weights.device))
        if options.top_p == 1:
            break
        weights *= torch.gt(weights, weights.gather(1, drawn[:, None]), out=logits[: len(rows)])
        again = weights.sum(1) >= max(options.top_p, 1e-30)
        rows, weights = rows[again], weights[again]
    return tokens


def _draw(weights: Tensor, uniform: Tensor) -> Tensor:
    """First a block of the vocabulary and then a token in it, which spares a running sum over all of it."""
    missing = -weights.shape[1] % _BLOCK
    blocks = (functional.pad(weights, (0, missing)) if missing else weights).unflatten(1, (-1, _BLOCK))
    block = _index_at(blocks.sum(2), uniform[:, :1])
    return block * _BLOCK + _index_at(blocks[torch.arange(len(block)), block], uniform[:, 1:])


def _index_at(weights: Tensor, share: Tensor) -> Tensor:
    running = weights.cumsum(1)
    # Rounding must never select what has no weight.
    beyond = (running > share * running[:, -1:]) & (weights > 0)
    return torch.where(beyond.any(1), beyond.byte().argmax(1), weights.argmax(1))
