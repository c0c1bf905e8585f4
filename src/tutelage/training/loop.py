"""The training loop."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import torch

from tutelage.errors import RewardError, RunError
from tutelage.network.quantization import BITS
from tutelage.network.tuning import Tuning
from tutelage.options import FinetuneOptions
from tutelage.progress import Progress, say
from tutelage.store.runs import resumable_step
from tutelage.training.checkpoints import Checkpoints, State
from tutelage.training.interrupts import Interrupts
from tutelage.training.log import Log
from tutelage.training.memory import MemoryPlan
from tutelage.training.optimizer import Optimizer
from tutelage.training.parallel.base import Parallel
from tutelage.training.passes import Mixture, Passes
from tutelage.training.settings import Settings
from tutelage.training.stage import Metrics, Stage, Update

_SECONDS_BETWEEN_CHECKPOINTS = 300
_RECENT_STEPS = 5
_QUANTIZED_SHARE = 0.2  # of the loss, with mixed_qat
_FIRST_LOSS_SCALE, _MOST_LOSS_SCALE, _STEPS_TO_RAISE_SCALE = 2.0**16, 2.0**24, 500


@dataclass
class Validation:
    """The best step has the most merit or, given `benchmark`, the highest value of `metric` in it."""

    metric: str
    merit: Callable[[Metrics], float]
    rises: bool  # whether more of `metric` is better
    benchmark: Callable[[], dict[str, float]] | None = None

    def improves(self, new: Metrics, old: Metrics | None) -> bool:
        def rank(scores: Metrics) -> tuple[float, float]:
            return scores[self.metric] if self.benchmark else 0, self.merit(scores)

        return old is None or rank(new) > rank(old)

    def shows_gain(self, new: Metrics, old: Metrics) -> bool:
        return (self.rises and new[self.metric] > old[self.metric]) or self.improves(new, old)


@dataclass
class Loop:
    tuning: Tuning
    stage: Stage
    validation: Validation | None
    options: FinetuneOptions
    settings: Settings
    memory: MemoryPlan
    checkpoints: Checkpoints
    parallel: Parallel
    optimizer: Optimizer

    def __post_init__(self) -> None:
        self._network = self.tuning.network
        self._team = self.parallel.team
        self._passes = Passes(self.parallel, self.stage, self.optimizer, self.memory)
        self._bits = BITS.get(self.options.quantized_for or "")
        self._first_quantized_step = int(self.options.qat_start * self.settings.steps)
        self._scales_loss = self._network.dtype == torch.float16
        self._state = State(loss_scale=_FIRST_LOSS_SCALE if self._scales_loss else 1)
        self._interrupts = Interrupts()

    def run(self, resumed_step: int | None, extended_step: int | None, track: Callable[[Metrics], None]) -> State:
        if resumed_step is not None:
            self._state = self.checkpoints.restore(resumed_step, self.optimizer, self.stage)
            if resumed_step == extended_step:
                self._state.stale_validations = 0
            say(f"Resuming after step {resumed_step}.")
        else:
            self.stage.begin({})
            self._state.before = self.validate(self.validation) if self.validation else None
        try:
            with self._interrupts.watched():
                self._train(track)
                self._save()
        except (KeyboardInterrupt, RewardError) as cause:
            if self.checkpoints.resumable and self._interrupts.is_between_steps and self._state.step:
                self._save()
                again = " The same call resumes from it." * isinstance(cause, KeyboardInterrupt)
                say(f"Saved step {self._state.step}.{again}")
            elif step := resumable_step(self.checkpoints.run.folder):
                say(f"The step was half done, so the last checkpoint is still that of step {step}.")
            raise
        return self._state

    def _save(self) -> None:
        self.checkpoints.save(self._state, self.optimizer, self.stage)

    def _train(self, track: Callable[[Metrics], None]) -> None:
        state, options, last_saved = self._state, self.options, time.monotonic()
        recent: deque[float] = deque(maxlen=_RECENT_STEPS)
        log = Log(self.settings)
        with Progress("Training", self.settings.steps, state.step, lines=not self.settings.logging_steps) as progress:
            while state.step < self.settings.steps:
                if state.step == self._first_quantized_step:  # no earlier one is what was asked for
                    state.best, state.best_step, state.stale_validations = None, None, 0
                is_stale = state.stale_validations >= (options.patience or math.inf)
                if is_stale and state.step > self._first_quantized_step:
                    break
                row = self.take_step()
                log.add(row)
                due = state.step % self.settings.eval_steps == 0 or state.step == self.settings.steps
                if self.validation and due:
                    row |= self._keep_score(self.validation)
                self.checkpoints.log(row)
                track(row)
                self._interrupts.end_step()

                overdue = any(self._team.gathered(time.monotonic() - last_saved > _SECONDS_BETWEEN_CHECKPOINTS))
                due = state.step % options.save_steps == 0 if options.save_steps else overdue
                if state.best_step == state.step or (due and self.checkpoints.resumable):
                    self._save()
                    last_saved = time.monotonic()
                recent.append(row[self.stage.shown])
                progress.advance(note=f"{self.stage.shown} {fmean(recent):.3f}")
                for callback in options.callbacks if self._team.leads else ():
                    callback(dict(row))
                if any(self._team.gathered(self._team.is_interrupted)):
                    raise KeyboardInterrupt

    def take_step(self) -> Metrics:
        state, started = self._state, time.perf_counter()
        lr = self.settings.schedule.lr_at(state.step, state.plateaus)
        seeds = np.random.SeedSequence([self.options.seed, state.step]).generate_state(self._team.size)
        torch.manual_seed(int(seeds[self._team.rank]))
        norms, tokens = [], 0

        def learn(update: Update) -> Metrics:
            nonlocal tokens
            if self.options.early_stopping and not self.parallel.can_drop_gradients:
                with torch.no_grad():
                    if not update.is_wanted(terms := self._passes.run(update, self._mixture())[0]):
                        return terms
                update = replace(update, is_wanted=bool)
            terms, computed, norm = self._gradient(update)
            tokens += computed
            if not update.is_wanted(terms):
                self.optimizer.drop_gradients()
                return terms
            self._interrupts.is_between_steps = False
            self._check_progress(terms["loss"], norm or 0)
            norms.append(self.optimizer.step(lr) or norm or 0)
            if not math.isfinite(norms[-1]):
                raise self._diverged("the gradient is not finite")
            self._network.weights_changed()
            return terms

        metrics = self.stage.step(state.step, learn)
        self._interrupts.is_between_steps = False
        state.step += 1
        if self._scales_loss and state.step % _STEPS_TO_RAISE_SCALE == 0:
            state.loss_scale = min(2 * state.loss_scale, _MOST_LOSS_SCALE)
        tokens, seconds = metrics.pop("tokens", tokens), time.perf_counter() - started
        return {
            "step": state.step,
            "epoch": round(state.step / self.settings.steps_per_epoch, 4),
            "batch": (state.step - 1) % self.settings.steps_per_epoch + 1,
            **metrics,
            **({"loss_scale": state.loss_scale} if self._scales_loss else {}),
            "lr": lr,
            "grad_norm": fmean(norms or [0]),
            "tokens": tokens,
            "tokens_per_second": round(tokens / seconds, 1),
            "ms_per_batch": round(1000 * seconds, 1),
        }

    def _gradient(self, update: Update) -> tuple[Metrics, int, float | None]:
        """The terms, the tokens and the gradient's norm. Where fp16 overflows, it is taken again at a lower scale."""
        state = self._state
        while True:
            self.tuning.set_dropout(True)
            terms, tokens = self._passes.run(update, self._mixture(), state.loss_scale)
            self.tuning.set_dropout(False)
            norm = self.optimizer.clip(state.loss_scale)
            if math.isfinite(norm or 0) or not math.isfinite(terms["loss"]) or state.loss_scale == 1:
                return terms, tokens, norm
            self.optimizer.drop_gradients()
            state.loss_scale /= 2

    def _mixture(self) -> Mixture:
        if not self._bits or self._state.step < self._first_quantized_step:
            return {None: 1}
        return {None: 1 - _QUANTIZED_SHARE, self._bits: _QUANTIZED_SHARE} if self.options.mixed_qat else {self._bits: 1}

    def _check_progress(self, loss: float, norm: float) -> None:
        """A run has diverged if its loss leaps far above both guessing and its own start, or stays above them."""
        state = self._state
        state.first_loss = loss if state.first_loss is None else state.first_loss
        state.recent_losses = [*state.recent_losses, loss][-_RECENT_STEPS:]
        ceiling = max(self.stage.hopeless_loss, 2 * state.first_loss)
        if not math.isfinite(loss + norm) or loss > 10 * ceiling or min(state.recent_losses) > ceiling:
            raise self._diverged(f"the loss is {loss:.3g}, from {state.first_loss:.3g} at the start")

    def _diverged(self, symptom: str) -> RunError:
        cure, folder = f"Try a lower lr than {self.settings.schedule.lr:g}", self.checkpoints.run.folder
        if resumable_step(folder) is not None:
            cure += f", under another name or with forced_rewrite. The last checkpoint is kept in {folder}"
        return RunError(f"Training diverged after step {self._state.step}: {symptom}. {cure}.")

    @torch.no_grad()
    def validate(self, validation: Validation) -> dict[str, float]:
        scores = self.stage.validate(lambda update: self._passes.run(update, {self._bits: 1})[0])
        if name := next((name for name, value in scores.items() if not math.isfinite(value)), None):
            raise self._diverged(f"the validation {name} is {scores[name]}")
        if validation.benchmark:
            with self.parallel.whole():
                scores |= self._team.leading(validation.benchmark)
        self._network.free_sampling_memory()
        return {f"eval_{name}": value for name, value in scores.items()}

    def _keep_score(self, validation: Validation) -> dict[str, float]:
        state, scores = self._state, self.validate(validation)
        state.stale_validations += 1
        if validation.improves(scores, state.best):
            state.best, state.stale_validations = scores, 0
            state.best_step = state.step if self.options.load_best_at_end else None
        state.plateaus += self.settings.schedule.is_plateau(state.step, state.stale_validations)
        say(f"Step {state.step}: " + ", ".join(f"{name} {value:.4f}" for name, value in scores.items()))
        return scores
