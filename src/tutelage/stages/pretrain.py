"""Pretraining: the loss of supervised fine-tuning, on every token of a corpus."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tutelage.stages.sft import Sft
from tutelage.tasks.perplexity import perplexity_of
from tutelage.training.stage import Metrics, Work

VALIDATED_TOKENS = 1 << 18


def validated_rows(windows: Any) -> Sequence[int]:
    return range(0, len(windows), math.ceil(len(windows.tokens) / VALIDATED_TOKENS))


class Pretrain(Sft):
    train: Any
    valid: Any
    scores_every_token = True

    def step(self, step: int, learn: Work) -> Metrics:
        if self.options.iterator_roll and (epoch := step // self.settings.steps_per_epoch):
            random = np.random.default_rng([self.options.seed, epoch, 1])
            self.train = replace(self.train, offset=int(random.integers(min(self.train.width, len(self.train.tokens)))))
        update = self.update_of(self.train, self.order.rows(step))
        found = learn(update)
        return found | {"perplexity": perplexity_of(found["loss"]), "tokens": update.counts["nll"]}

    def validate(self, measure: Work) -> Metrics:
        update = self.update_of(self.valid, validated_rows(self.valid)[:: self.thinning])
        loss = measure(update)["loss"]
        scores = {"loss": loss, "perplexity": perplexity_of(loss)}
        if not self.valid.text.keeps_spaces:  # so the tokens do not tell the text's size
            return scores
        texts = (self.valid.text.decode(branch.tokens[branch.scored].tolist()) for (branch,) in update.units)
        bits, size = loss * update.counts["nll"] / math.log(2), sum(len(text.encode()) for text in texts)
        return scores | {"bits_per_byte": bits / max(size, 1)}
