"""What is timed. A job names its work, the worker for each side, and the settings that its peer may choose from."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks.data import SMOLLM2, SUMMARIZE, Rows, dialogues, long_rows, short_rows
from benchmarks.models import BART, GPT2, JUDGE, QWEN3
from benchmarks.workers.protocol import Settings, Work

BATCH_SIZE = 8
# On a CPU, TRL's chunked head scores every position and does so again for the gradient, so plain Trainer may win.
_DECODER_TRAINERS = ("Trainer", "SFTTrainer")


@dataclass(frozen=True)
class Job:
    name: str
    model: str
    algo: str
    lr: float
    target: float  # the ratio to reach
    trainers: tuple[str, ...]  # the peer's classes that can do the job, the fastest first
    stage: str = "sft"
    batch_size: int = BATCH_SIZE
    micro_batches: tuple[int, ...] = (1, 2)  # the peer's best on a CPU, the fastest first
    our_worker: str = "train_ours"
    peer_worker: str = "train_peer"
    peer_pins: str | None = None  # where the peer needs an environment of its own
    rows: Callable[[Path, int], Rows] = dialogues
    prompt: str = SUMMARIZE
    options: dict[str, Any] = field(default_factory=dict)  # of ours, where the job is about one
    most_steps: int | None = None  # where a step is very long

    def work(self, data: Path, steps: int, precision: str) -> Work:
        """The rows and options for one warm-up step and `steps` timed ones."""
        rows = self.rows(data, self.batch_size * (1 + min(steps, self.most_steps or steps)))
        if self.stage in ("dpo", "kto", "reward"):
            # KTO takes a neighbour's answer for a stranger's, so that must not be the row's own.
            back = 3 if self.stage == "kto" else 1
            rows = [row | {"other": rows[at - back]["summary"]} for at, row in enumerate(rows)]
        return Work(self.model, self.algo, self.lr, precision, self.batch_size, self.prompt, rows, self.stage)

    def peer_defaults(self) -> Settings:
        return {"trainer": self.trainers[-1]}

    def peer_shortlist(self, device: str) -> list[Settings]:
        """The likeliest winners of the search. A CPU gains from having no padding, an accelerator from large passes."""
        sizes = self.micro_batches if device == "cpu" else (8, 4)
        return [
            {"trainer": trainer, "micro_batch": size, "activation_checkpointing": False, "sort_by_length": True}
            for trainer in self.trainers
            for size in sizes
        ]

    def peer_choices(self, trainer: str, precision: str) -> list[list[Settings]]:
        """Groups of alternative changes that bear on a trainer's speed and not on its result.

        Left out: `packing`, which changes the examples in a step (`padding_free` is the same layout without that),
        `loss_type`, whose only other value is another loss, and the optimizer, which is fused by default.
        """
        layouts: list[Settings] = [{"micro_batch": size} for size in (1, 2, 4, 8)]
        if trainer == "SFTTrainer":
            layouts += [{"micro_batch": size, "padding_free": True} for size in (2, 8)]
        if trainer == "PPOTrainer":
            return [layouts]
        choices = [layouts, [{"attention": "eager"}]]
        if precision == "bf16" and self.algo == "lora":
            choices.append([{"bf16_base": True}])  # frozen weights need no fp32 master copy
        return [*choices, [{"torch_compile": True}]]


_SFT = Job("sft-lora", SMOLLM2, "lora", lr=5e-4, target=3, trainers=_DECODER_TRAINERS)
_OTHER = replace(_SFT, target=2, batch_size=4)
_GPT2 = replace(_OTHER, name="sft-gpt2", model=GPT2, algo="full_param", lr=5e-5, micro_batches=(2, 1))
JOBS = {
    job.name: job
    for job in (
        Job("sft-full", SMOLLM2, "full_param", lr=5e-5, target=3, trainers=_DECODER_TRAINERS),
        _SFT,
        Job(
            "t5-lora",
            "google/flan-t5-base",
            "lora",
            lr=5e-4,
            target=2.5,
            trainers=("Seq2SeqTrainer",),
            micro_batches=(2, 1),
        ),
        Job("dpo-lora", SMOLLM2, "lora", lr=2e-5, target=5, trainers=("DPOTrainer",), stage="dpo"),
        Job("grpo", SMOLLM2, "lora", 2e-5, 8, ("GRPOTrainer",), stage="grpo", batch_size=2, micro_batches=(2, 4)),
        Job(
            "ppo-t5",
            "google/flan-t5-small",
            "full_param",
            1e-5,
            3,
            ("PPOTrainer",),
            stage="ppo",
            micro_batches=(8, 2),
            peer_worker="ppo_peer",
            peer_pins="peers-ppo",
        ),
        replace(_OTHER, name="kto-lora", lr=2e-5, trainers=("KTOTrainer",), stage="kto", micro_batches=(2, 4)),
        replace(
            _OTHER, name="reward", model=JUDGE, algo="full_param", lr=2e-5, trainers=("RewardTrainer",), stage="reward"
        ),
        replace(_OTHER, name="sft-qlora", algo="qlora", micro_batches=(2, 1)),
        _GPT2,
        *(
            replace(_GPT2, name=f"sft-gpt2-{backend}", target=1, options={"backend": backend, "num_processes": 2})
            for backend in ("ddp", "fsdp", "deepspeed")
        ),
        replace(_OTHER, name="sft-qwen3", model=QWEN3, lr=5e-5, batch_size=2),
        replace(_GPT2, name="sft-bart", model=BART, trainers=("Seq2SeqTrainer",)),
        replace(_GPT2, name="sft-short", batch_size=32, micro_batches=(16, 8), rows=short_rows, prompt="{dialogue}"),
        replace(_OTHER, name="sft-long", batch_size=1, micro_batches=(1,), rows=long_rows, most_steps=1),
    )
}
