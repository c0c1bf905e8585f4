"""Choosing the next token of each row."""

import torch
from torch import Tensor

from tutelage.options import GenerateOptions


def sample(logits: Tensor, uniform: Tensor, options: GenerateOptions) -> Tensor:
    """Each row brings its own random number in [0, 1), so its sample does not depend on its neighbours."""
    logits = (logits - logits.amax(-1, keepdim=True)) / max(options.temperature, 1e-20)
    ranked = None
    if options.top_k or options.top_p < 1:
        logits, ranked = logits.topk(min(options.top_k or logits.shape[-1], logits.shape[-1]))
    cumulative = logits.softmax(-1).cumsum(-1)
    # top_p keeps the first token at which it is reached.
    total = cumulative[:, -1:]
    last = torch.searchsorted(cumulative, total * options.top_p)
    chosen = torch.searchsorted(cumulative, uniform[:, None] * cumulative.gather(1, last), right=True).minimum(last)
    return (chosen if ranked is None else ranked.gather(1, chosen)).squeeze(1)
