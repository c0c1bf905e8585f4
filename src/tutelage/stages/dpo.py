"""Direct preference optimization and its variants, in which the model's own log-probabilities are the scores."""

from collections.abc import Sequence

from torch import Tensor

from tutelage import losses
from tutelage.network.base import Network
from tutelage.stages.examples import Examples
from tutelage.stages.referenced import ReferencedStage, totals
from tutelage.stages.reward import ranked_pairs, standing
from tutelage.stages.rows import Setup
from tutelage.training.stage import Unit, Update


class Dpo(ReferencedStage):
    def __init__(self, train: Examples, valid: Examples | None, setup: Setup) -> None:
        super().__init__(train, valid, setup)
        self._loss, sft_weight = self.options.loss, self.options.sft_weight
        self._beta = self.options.beta or (2.0 if self._loss == "simpo" else 0.1)
        self._weights = {"preference": 1, "nll": float(self._loss == "orpo") if sft_weight is None else sft_weight}
        self.needs_reference = self._loss in ("sigmoid", "ipo")

    def update_of(self, examples: Examples, rows: Sequence[int]) -> Update:
        counts = dict.fromkeys([*self._weights, "accuracy", "margin"], len(rows))
        return Update([self.answers(examples, row) for row in rows], counts, self._weights)

    def sums(self, network: Network, units: Sequence[Unit]) -> dict[str, Tensor]:
        answers = [answer for unit in units for answer in unit]
        logprobs = totals(network, answers)
        means = logprobs / logprobs.new_tensor([len(answer.scored) for answer in answers])
        if self.needs_reference:
            scores = logprobs - logprobs.new_tensor([answer.reference for answer in answers])
        else:
            scores = losses.log_odds(means) if self._loss == "orpo" else means
        margins, shares = ranked_pairs(scores, units)
        is_best = means.new_tensor([answer is unit[0] for unit in units for answer in unit])
        return {"preference": self._of(margins) @ shares, "nll": -means @ is_best, **standing(margins, shares)}

    def _of(self, margins: Tensor) -> Tensor:
        if self._loss == "ipo":
            return losses.ipo(margins, self._beta)
        if self._loss == "orpo":
            return self._beta * losses.pairwise(margins)
        return losses.pairwise(self._beta * margins - self.options.margin * (self._loss == "simpo"))
