"""Fitting a run into memory before its weights load: the engine, the optimizer's form, or a refusal."""

from dataclasses import replace
from pathlib import Path

import torch

from tutelage.errors import RunError
from tutelage.network.base import Network
from tutelage.network.four_bits import BYTES_A_WEIGHT
from tutelage.network.loading import Loader
from tutelage.network.plain import rope_depends_on_length
from tutelage.options import FinetuneOptions
from tutelage.ranks.team import Team
from tutelage.training.memory import room_on_a_rank
from tutelage.training.optimizer import is_in_8_bits
from tutelage.training.parallel.base import Parallel
from tutelage.training.parallel.choice import Needs, choose

_ADAPTER_SHARE = 1 / 1200  # of the weights, for each unit of an adapter's rank


class Fitting:
    def __init__(
        self, loader: Loader, options: FinetuneOptions, optimizer: str, team: Team, saved_optimizer: Path | None
    ) -> None:
        self._loader, self._options, self._team = loader, options, team
        self._needs, self._room = _needs_of(loader, options, optimizer), room_on_a_rank(loader.device, team)
        on_cpu, in_fp16 = loader.device.type == "cpu", loader.dtype == torch.float16
        in_8_bits = None if saved_optimizer is None else is_in_8_bits(saved_optimizer)
        self.choice = choose(options, self._needs, team.size, self._room, on_cpu, in_fp16, in_8_bits)
        if (needed := self.choice.on_a_rank(self._needs, team.size)) > self._room:
            raise RunError(
                f"{'Training' if options.lora else 'Training every weight'} needs about {needed / 1e9:.1f} GB, and the "
                f"{loader.device} has {self._room / 1e9:.1f} GB free. {self._cure(optimizer)}"
            )
        loader.will_be_sharded, loader.copies = self.choice.is_sharded, team.on_this_machine

    def to_come(self, trained: int) -> int:
        """The bytes of gradients and the optimizer's state on a rank."""
        ranks = self._team.size
        whole = self.choice.on_a_rank(replace(self._needs, frozen_bytes=0, trained=trained), ranks)
        return whole - 4 * trained // (ranks if self.choice.is_sharded else 1)

    def parallel(self, network: Network) -> Parallel:
        common = network, self._team, self._options
        if self.choice.backend == "deepspeed":
            from tutelage.training.parallel.zero import Zero

            return Zero(*common, self.choice)
        if self.choice.backend == "fsdp":
            from tutelage.training.parallel.fsdp import Fsdp

            return Fsdp(*common)
        from tutelage.training.parallel.ddp import Ddp

        return (Ddp if self.choice.backend else Parallel)(*common)

    def _cure(self, optimizer: str) -> str:
        """What would fit."""
        if self._loader.is_fresh:
            return "Choose a smaller configuration."
        offloaded = self._needs.on_a_rank(state=0)
        if self._loader.device.type == "cuda" and offloaded < self._room and not self.choice.offloads:
            return "Set offload=True, which needs DeepSpeed, or use algo='lora'."
        for algo in ("lora", "qlora"):
            needs = _needs_of(self._loader, self._options.model_copy(update={"algo": algo}), optimizer)
            if needs.on_a_rank() < self._room:
                return f"Use algo={algo!r}, which needs about {needs.on_a_rank() / 1e9:.1f} GB."
        return "Choose a smaller model, or more GPUs."


def check_engine(loader: Loader, options: FinetuneOptions, optimizer: str) -> None:
    """The refusals that do not depend on the memory."""
    choose(options, _needs_of(loader, options, optimizer), 1, 0, True, loader.dtype == torch.float16, None)


def _needs_of(loader: Loader, options: FinetuneOptions, optimizer: str) -> Needs:
    count = loader.parameter_count
    can_shard = options.algo != "qlora" and not rope_depends_on_length(loader.config)
    if not options.lora:
        return Needs(0, count, optimizer, can_shard)
    config = loader.config.get_text_config()
    tables = getattr(config, "vocab_size", 0) * getattr(config, "hidden_size", 0)
    tables = min(count, tables * (1 if getattr(loader.config, "tie_word_embeddings", False) else 2))
    each = BYTES_A_WEIGHT if options.algo == "qlora" else loader.dtype.itemsize
    trained = int((count - tables) * _ADAPTER_SHARE * options.lora_rank)
    return Needs(int(4 * tables + each * (count - tables)), trained, optimizer, can_shard)
