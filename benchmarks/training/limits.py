"""`qlora-3b`: the memory that a large model trains in. `forecasts`: dry runs against the runs that they foretell."""

from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.data import SUMMARIZE, dialogues, required
from benchmarks.models import LLAMA_3B, located
from benchmarks.processes import OUR_PYTHON, run_worker
from benchmarks.tables import Listing

JOBS = ("qlora-3b", "forecasts")
_MOST_BYTES, _MOST_ERROR = 8e9, 0.25


def measure(job: str, data: Path, precision: str) -> Listing:
    talks = [{"prompt": SUMMARIZE.format(**row), "response": row["summary"]} for row in dialogues(data, 130)]
    return _qlora(talks, precision) if job == "qlora-3b" else _forecasts(talks, data, precision)


def _qlora(talks: list[dict[str, str]], precision: str) -> Listing:
    options = {"algo": "qlora", "max_steps": 2, "batch_size": 1}
    work = {"model": located(LLAMA_3B), "precision": precision, "rows": talks[:2], "options": options}
    reply, _, peak = run_worker(OUR_PYTHON, "finetune_ours", work)
    row = {"peak GB": round(peak / 1e9, 2), "whole run, s": round(reply["seconds"])}
    steps = {name: [round(each[name], 2) for each in reply["history"]] for name in ("loss", "tokens", "ms_per_batch")}
    return Listing("qlora-3b", [row | steps], peak < _MOST_BYTES)


def _forecasts(talks: list[dict[str, str]], data: Path, precision: str) -> Listing:
    pairs = [
        {"prompt": row["response"], "chosen": row["response"][:60], "rejected": other["response"]}
        for row, other in pairwise(talks)
    ]
    text = required(data, "pretrain/shakespeare/valid.txt")
    jobs: dict[str, tuple[str, Any, dict[str, Any]]] = {
        "flan-t5-small, sft, lora": ("google/flan-t5-small", talks, {"epochs": 1}),
        "distilgpt2, pretrain, in full": (
            "distilbert/distilgpt2",
            str(text),
            {"stage": "pretrain", "max_steps": 16, "seq_len": 128, "batch_size": 4},
        ),
        "distilgpt2, dpo, qlora": ("distilbert/distilgpt2", pairs, {"stage": "dpo", "algo": "qlora", "epochs": 1}),
    }
    rows, errors = [], []
    for name, (model, given, options) in jobs.items():
        work = {"model": model, "precision": precision, "rows": given}
        told = run_worker(OUR_PYTHON, "finetune_ours", work | {"options": options | {"dry_run": True}})[0]
        real, _, peak = run_worker(OUR_PYTHON, "finetune_ours", work | {"options": options})
        errors += [told["forecast"] / real["seconds"] - 1, told["peak_bytes"] / (real["device_bytes"] or peak) - 1]
        times = f"{told['forecast']:.0f}, {real['seconds']:.0f} ({errors[-2]:+.0%})"
        memory = f"{told['peak_bytes'] / 1e9:.2f}, {(real['device_bytes'] or peak) / 1e9:.2f} ({errors[-1]:+.0%})"
        rows.append({"job": name, "s, foretold and real": times, "GB": memory, "dry run, s": round(told["seconds"])})
    return Listing("forecasts", rows, max(map(abs, errors)) <= _MOST_ERROR)
