"""Proximal policy optimization, with a linear value head on the policy's last hidden states."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from statistics import fmean

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tutelage import losses
from tutelage.network.base import Network, by_branch
from tutelage.stages.online import Group, OnlineStage, Rollout, joined, tokens_in
from tutelage.training.stage import Unit, Update

_VALUE_STEP = 0.1  # about how far an optimizer step can move a value through the head


class Ppo(OnlineStage):
    default_n, default_kl_coef, default_no_stop_penalty = 1, 0.1, 1.0
    default_kl_goal = 7.0  # a reward model's scale is arbitrary, so no fixed price keeps every run near its start

    @cached_property
    def _head(self) -> nn.Parameter:
        """Its weights and then its bias."""
        width = self.network.model.get_output_embeddings().in_features
        return nn.Parameter(torch.zeros(width + 1, device=self.network.device))

    def heads(self) -> dict[str, tuple[nn.Parameter, float]]:
        return {"value head": (self._head, _VALUE_STEP / len(self._head))}

    def state(self) -> dict[str, Tensor]:
        return {"value head": self._head.detach()}

    def begin(self, saved: dict[str, Tensor]) -> None:
        if saved:
            self._head.data.copy_(saved["value head"])

    def updates(self, groups: list[Group], random: np.random.Generator) -> Iterator[Update]:
        rollouts = [rollout for group in groups for rollout in group]
        weights = {"policy": 1, "value": self.options.value_coef}
        self._estimate_advantages(rollouts)
        for _ in range(self.options.ppo_epochs):
            for batch in self.mini_batches(groups, math.ceil(len(rollouts) / 2), random):
                counts = dict.fromkeys([*weights, *self.policy_measures], tokens_in(batch))
                yield Update([(rollout,) for rollout in batch], counts, weights)

    def sums(self, network: Network, units: Sequence[Unit]) -> dict[str, Tensor]:
        rollouts = [rollout for (rollout,) in units]
        logprobs, states = network.read(rollouts, self.options.temperature)
        policy, measures = self.policy_loss(logprobs, rollouts)
        old, returns = (joined(rollouts, name, network.device) for name in ("values", "returns"))
        value = losses.clipped_value(self._values(states), old, returns, self.options.value_clip_range)
        return {"policy": policy.sum(), "value": value.sum(), **measures}

    def _values(self, states: Tensor) -> Tensor:
        # The size of these states differs a hundredfold between families.
        return functional.layer_norm(states.float(), states.shape[-1:]) @ self._head[:-1] + self._head[-1]

    def _estimate_advantages(self, rollouts: list[Rollout]) -> None:
        network, options = self.network, self.options
        self.annotate(rollouts, "values", lambda part: self._values(network.read(part).states), self.parallel.in_parts)
        baseline = fmean(map(self.earned, rollouts)) if options.reward_baseline is None else options.reward_baseline
        for rollout in rollouts:
            own = rollout.by_token
            rewards = self.kl_coef * (own.get("reference", own["sampled"]) - own["sampled"])
            rewards[-1] += self.earned(rollout) - baseline
            own["advantages"] = losses.generalized_advantages(rewards, own["values"], options.gamma, options.gae_lambda)
            own["returns"] = own["advantages"] + own["values"]
        whitened = by_branch(losses.whitened(joined(rollouts, "advantages")), rollouts)
        for rollout, advantages in zip(rollouts, whitened, strict=True):
            rollout.by_token["advantages"] = advantages
