"""Group relative policy optimization: an answer's advantage is its reward over the mean of its prompt's answers."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from tutelage import losses
from tutelage.network.base import Network
from tutelage.stages.online import Group, OnlineStage, joined, tokens_in
from tutelage.training.stage import Unit, Update


class Grpo(OnlineStage):
    default_n, default_kl_coef, default_no_stop_penalty = 8, 0.01, 0.0

    def updates(self, groups: list[Group], random: np.random.Generator) -> Iterator[Update]:
        original = self.options.grpo_loss == "original"
        for group in groups:
            rewards = torch.tensor(list(map(self.earned, group)), dtype=torch.float64)
            if rewards.min() < rewards.max():  # equal ones teach nothing
                advantages = losses.whitened(rewards) if original else rewards - rewards.mean()
                for rollout, advantage in zip(group, advantages.tolist(), strict=True):
                    length = len(rollout.scored)
                    rollout.by_token["advantages"] = torch.full((length,), advantage)
                    rollout.by_token["shares"] = torch.full((length,), 1 / length if original else 1.0)
        weights = {"policy": 1, **({"divergence": self.kl_coef} if self.kl_coef else {})}
        for batch in self.mini_batches(groups, sum(map(len, groups)), random):
            if telling := [rollout for rollout in batch if "advantages" in rollout.by_token]:
                counts = dict.fromkeys(weights, len(batch) if original else tokens_in(batch))
                counts |= dict.fromkeys(self.policy_measures, tokens_in(telling))
                yield Update([(rollout,) for rollout in telling], counts, weights)

    def sums(self, network: Network, units: Sequence[Unit]) -> dict[str, Tensor]:
        rollouts = [rollout for (rollout,) in units]
        logprobs = network.read(rollouts, self.options.temperature).logprobs
        (policy, sums), shares = self.policy_loss(logprobs, rollouts), joined(rollouts, "shares", network.device)
        if self.kl_coef:
            sums["divergence"] = losses.kl_estimate(logprobs, joined(rollouts, "reference", network.device)) @ shares
        return {"policy": policy @ shares, **sums}
