"""The alignment losses, as functions of tensors. Each gives a value for every pair or token, for its caller to sum."""

import torch
from torch import Tensor
from torch.nn import functional


def pairwise(margins: Tensor) -> Tensor:
    """Bradley and Terry's logistic loss, on how far the better answer is ahead."""
    return -functional.logsigmoid(margins)


def ipo(margins: Tensor, beta: float) -> Tensor:
    return (margins - 1 / (2 * beta)) ** 2


def log_odds(logprobs: Tensor) -> Tensor:
    return logprobs - (-logprobs.clamp(max=-1e-6).expm1()).log()


def kto(log_ratios: Tensor, good: Tensor, reference_point: float, beta: float) -> Tensor:
    gains = beta * (log_ratios - reference_point)
    return 1 - torch.sigmoid(torch.where(good, gains, -gains))


def kl_estimate(logprobs: Tensor, others: Tensor) -> Tensor:
    """Of the divergence from the `others`' distribution, at tokens drawn from the first. It is never negative."""
    gaps = (others - logprobs).clamp(max=20)
    return (gaps.expm1() - gaps).clamp(min=0)


def clipped_policy(logprobs: Tensor, old: Tensor, advantages: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """The loss, and where the clip took its gradient away."""
    ratios = (logprobs - old).clamp(max=20).exp()
    free, held = -advantages * ratios, -advantages * ratios.clamp(1 - clip, 1 + clip)
    return torch.maximum(free, held), held > free


def clipped_value(values: Tensor, old: Tensor, returns: Tensor, clip: float) -> Tensor:
    held = values.clamp(old - clip, old + clip)
    return torch.maximum((values - returns) ** 2, (held - returns) ** 2) / 2


def generalized_advantages(rewards: Tensor, values: Tensor, gamma: float, decay: float) -> Tensor:
    """Of one answer, after whose last token nothing more is earned."""
    surprises = (rewards + gamma * functional.pad(values[1:], (0, 1)) - values).tolist()
    for at in reversed(range(len(surprises) - 1)):
        surprises[at] += gamma * decay * surprises[at + 1]
    return rewards.new_tensor(surprises)


def whitened(values: Tensor) -> Tensor:
    return (values - values.mean()) / (values.std(correction=int(len(values) > 1)) + 1e-8)
