"""What PPO and GRPO have in common: a step samples answers from the live weights, and then learns from them."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from tutelage import losses
from tutelage.errors import InputError
from tutelage.network.base import by_branch
from tutelage.network.forest import Branch
from tutelage.stages.kl_price import KlPrice
from tutelage.stages.rows import RowOrder, Setup
from tutelage.training.stage import Metrics, Stage, Update, Work

_SHOWN_SAMPLES = 4
_VALIDATED_AT_ONCE = 256  # prompts


@dataclass(slots=True)
class Rollout(Branch):
    """A sampled answer. `by_token` has `sampled`, its log-probabilities as drawn, and what a stage adds."""

    by_token: dict[str, Tensor] = field(default_factory=dict)
    prompt: str = ""
    text: str = ""
    stopped: bool = False
    reward: float = 0.0
    reward_parts: dict[str, float] = field(default_factory=dict)


Group = list[Rollout]  # the answers to one prompt


class Prompts(Protocol):
    longest: int  # in tokens, with an answer

    def __len__(self) -> int: ...

    def rollouts(self, rows: Sequence[int], n: int, seed: tuple[int, ...]) -> list[Group]: ...


def joined(rollouts: Sequence[Rollout], name: str, device: torch.device | None = None) -> Tensor:
    return torch.cat([rollout.by_token[name] for rollout in rollouts]).to(device)


def tokens_in(rollouts: Sequence[Rollout]) -> int:
    return sum(len(rollout.scored) for rollout in rollouts)


class OnlineStage(Stage):
    criterion, criterion_rises, shown = "eval_reward", True, "reward"
    policy_measures = ("clip_fraction", "change", "sampler_gap")
    default_n: int
    default_kl_coef: float
    default_no_stop_penalty: float
    default_kl_goal: float | None = None

    def __init__(self, train: Prompts, valid: Prompts | None, setup: Setup, keep: Callable[[Metrics], None]) -> None:
        """`keep` is given a few of each step's answers."""
        self._train, self._valid, self._keep = train, valid, keep
        self.tuning, self.network, self.options = setup.tuning, setup.tuning.network, setup.options
        self.parallel = setup.parallel
        self._order, self._n = RowOrder(len(train), setup), self.options.n or self.default_n
        if self._n == min(setup.settings.batch_size, len(train)) == 1 and self.options.reward_baseline is None:
            raise InputError(
                "A rollout would have one answer, which earns nothing over the rollout's mean. "
                "Raise n or batch_size, or give reward_baseline."
            )
        self.longest_unit = max(train.longest, valid.longest if valid else 0)
        given, penalty = self.options.kl_coef, self.options.no_stop_penalty
        self.kl_coef = self.default_kl_coef if given is None else given
        goal = self.options.adaptive_kl or (self.default_kl_goal if given is None else None)
        self._kl_price = KlPrice(self.kl_coef, goal or math.inf)
        self._penalty = (self.default_no_stop_penalty if penalty is None else penalty) * self.options.expects_an_end
        if self.kl_coef:
            with self.tuning.reference():  # which may load a model, and must do so before memory is planned
                pass

    def step(self, step: int, learn: Work) -> Metrics:
        groups = self._explore(self._train, self._order.rows(step), self._n, (self.options.seed, 0, step))
        rollouts, results = [rollout for group in groups for rollout in group], []
        for each in rollouts[:: self._n][:_SHOWN_SAMPLES]:
            self._keep({"step": step + 1, "prompt": each.prompt, "completion": each.text, "reward": each.reward})
        metrics = self._summary(rollouts)
        self.kl_coef = self._kl_price.at(metrics["log_ratio"] or 0)
        for update in self.updates(groups, np.random.default_rng([self.options.seed, 2, step])):
            update.is_wanted = self._is_near
            results.append(learn(update))
            if not self._is_near(results[-1]):
                break
        metrics |= {"kl_coef": self.kl_coef, "updates": sum(map(self._is_near, results))}
        metrics |= {"loss": 0.0, "clip_fraction": 0.0, "change": 0.0, "sampler_gap": None}
        if results:  # only in the first update are the weights those that sampled
            metrics |= {name: fmean(result[name] for result in results) for name in results[0]}
            metrics["sampler_gap"] = results[0]["sampler_gap"]
        return metrics

    def work_in(self, step: int) -> int:
        return len(self._order.rows(step))

    def validate(self, measure: Work) -> Metrics:
        """Always with the same random numbers, so that steps compare."""
        assert self._valid
        rows, rollouts = range(0, len(self._valid), self.thinning), []
        for start in range(0, len(rows), _VALIDATED_AT_ONCE):
            groups = self._explore(self._valid, rows[start:][:_VALIDATED_AT_ONCE], 1, (self.options.seed, 1))
            rollouts += [rollout for (rollout,) in groups]
        found = {name: value for name, value in self._summary(rollouts).items() if value is not None}
        scores = {f"eval_{name}": value for name, value in found.items()}
        return {"net_reward": self.merit(scores), **found, "kl_coef": self._kl_price.at(found.get("log_ratio", 0))}

    def merit(self, scores: Metrics) -> float:
        earned = scores["eval_reward"] - self._penalty * (1 - scores["eval_stopped"])
        return earned - self._kl_price.total(scores.get("eval_log_ratio", 0))

    @abstractmethod
    def updates(self, groups: list[Group], random: np.random.Generator) -> Iterator[Update]: ...

    def earned(self, rollout: Rollout) -> float:
        return rollout.reward - self._penalty * (not rollout.stopped)

    def mini_batches(self, groups: list[Group], default: int, random: np.random.Generator) -> Iterator[list[Rollout]]:
        """In a new order, in which a prompt's answers stay neighbours."""
        rollouts = [rollout for index in random.permutation(len(groups)) for rollout in groups[index]]
        size = self.options.mini_batch_size or default
        return (rollouts[start : start + size] for start in range(0, len(rollouts), size))

    def policy_loss(self, logprobs: Tensor, rollouts: Sequence[Rollout]) -> tuple[Tensor, dict[str, Tensor]]:
        """For each token, and the sums of `policy_measures`."""
        sampled, advantages = (joined(rollouts, name, logprobs.device) for name in ("sampled", "advantages"))
        loss, clipped = losses.clipped_policy(logprobs, sampled, advantages, self.options.clip_range)
        measures = clipped, losses.kl_estimate(sampled, logprobs), (logprobs - sampled).abs()
        return loss, {name: each.sum() for name, each in zip(self.policy_measures, measures, strict=True)}

    def annotate(self, rollouts: Sequence[Rollout], name: str, compute: Callable[..., Tensor], in_parts: Any) -> None:
        """Add to `by_token` what `compute` gives for the tokens of some rollouts."""
        with torch.no_grad():
            found = in_parts(rollouts, lambda part: [own.clone() for own in by_branch(compute(part).cpu(), part)])
        for rollout, own in zip(rollouts, found, strict=True):
            rollout.by_token[name] = own

    def _is_near(self, terms: Metrics) -> bool:
        return not self.options.early_stopping or terms["change"] <= self.options.target_kl

    def _explore(self, prompts: Prompts, rows: Sequence[int], n: int, seed: tuple[int, ...]) -> list[Group]:
        """Each rank answers some of the prompts, and then all have every answer."""
        with self.parallel.whole():
            return self.parallel.team.mapped(rows, lambda own: self._explore_alone(prompts, own, n, seed))

    def _explore_alone(self, prompts: Prompts, rows: Sequence[int], n: int, seed: tuple[int, ...]) -> list[Group]:
        groups, temperature = prompts.rollouts(rows, n, seed), self.options.temperature
        self.network.free_sampling_memory()
        if self.kl_coef:
            with self.tuning.reference() as reference:
                rollouts = [rollout for group in groups for rollout in group]
                self.annotate(
                    rollouts, "reference", lambda part: reference.read(part, temperature).logprobs, reference.in_parts
                )
        return groups

    def _summary(self, rollouts: list[Rollout]) -> dict[str, Any]:
        sampled, kl, log_ratio = joined(rollouts, "sampled"), None, None
        if self.kl_coef:
            reference = joined(rollouts, "reference")
            kl = losses.kl_estimate(sampled, reference).sum().item() / len(rollouts)
            log_ratio = (sampled - reference).sum().item() / len(rollouts)
        parts = rollouts[0].reward_parts if len(rollouts[0].reward_parts) > 1 else ()
        return {
            "reward": fmean(rollout.reward for rollout in rollouts),
            **{f"reward/{name}": fmean(rollout.reward_parts[name] for rollout in rollouts) for name in parts},
            "kl": kl,
            "log_ratio": log_ratio,
            "entropy": -sampled.mean().item(),
            "length": len(sampled) / len(rollouts),
            "stopped": fmean(rollout.stopped for rollout in rollouts),
        }
