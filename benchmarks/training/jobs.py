"""What is timed. A job names its work, the worker for each side, and the settings that its peer may choose from."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.data import SMOLLM2, SUMMARIZE, dialogues
from benchmarks.workers.protocol import Settings, Work

BATCH_SIZE = 8
# On a CPU, TRL's chunked head scores every position and does so again for the gradient, so plain Trainer may win.
_DECODER_TRAINERS = ("SFTTrainer", "Trainer")


@dataclass(frozen=True)
class Job:
    name: str
    model: str
    algo: str
    lr: float
    target: float  # the ratio to reach
    trainers: tuple[str, ...]  # the peer's classes that can do the job, the usual one first
    stage: str = "sft"
    batch_size: int = BATCH_SIZE
    micro_batches: tuple[int, ...] = (1, 2)  # the peer's best on a CPU
    our_worker: str = "train_ours"
    peer_worker: str = "train_peer"
    peer_pins: str | None = None  # where the peer needs an environment of its own

    def work(self, data: Path, steps: int, precision: str) -> Work:
        """The rows and options for one warm-up step and `steps` timed ones."""
        rows = dialogues(data, self.batch_size * (1 + steps))
        if self.stage == "dpo":
            rows = [row | {"other": rows[at - 1]["summary"]} for at, row in enumerate(rows)]
        return Work(self.model, self.algo, self.lr, precision, self.batch_size, SUMMARIZE, rows, self.stage)

    def peer_defaults(self) -> Settings:
        return {"trainer": self.trainers[0]}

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


JOBS = {
    job.name: job
    for job in (
        Job("sft-full", SMOLLM2, "full_param", lr=5e-5, target=3, trainers=_DECODER_TRAINERS),
        Job("sft-lora", SMOLLM2, "lora", lr=5e-4, target=3, trainers=_DECODER_TRAINERS),
        Job("t5-lora", "google/flan-t5-base", "lora", lr=5e-4, target=2.5, trainers=("Seq2SeqTrainer",)),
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
            micro_batches=(2, 8),
            peer_worker="ppo_peer",
            peer_pins="peers-ppo",
        ),
    )
}
