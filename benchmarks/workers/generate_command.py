"""Times `tutelage inference` from the command to the file. Here a prompt is a row, for the command to fill in."""

import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks.workers.protocol import OPENING, Generation, Settings, read_generation, write_reply


def main() -> None:
    work, settings = read_generation()
    # Compiled kernels stay on disk, as a peer's converted model does. Nothing else outlives this command.
    warm_up_seconds, _ = _command(work.shortened(work.warm_up, OPENING), settings, "warm-up")
    seconds, rows = _command(work, settings, "timed")

    from transformers import AutoTokenizer  # only now, as a child's peak memory starts from its parent's

    tokenizer = AutoTokenizer.from_pretrained(work.model)
    answers = [tokenizer.encode(row["predict"], add_special_tokens=False) for row in rows]
    write_reply(
        seconds=seconds,
        warm_up_seconds=warm_up_seconds,
        # The file holds text, which does not always split into the tokens that made it.
        lengths=[
            work.max_tokens if row["finish_reason"] == "length" else len(answer)
            for row, answer in zip(rows, answers, strict=True)
        ],
        greedy=answers,
        versions={"tutelage": version("tutelage")},
    )


def _command(work: Generation, settings: Settings, name: str) -> tuple[float, list[dict[str, Any]]]:
    source, output = Path(f"{name}.jsonl"), Path(f"{name}-answers.jsonl")
    source.write_text("".join(f"{json.dumps(row)}\n" for row in work.prompts))
    options = {**settings, "max-tokens": work.max_tokens, "min-tokens": work.min_tokens, "output": output}
    flags = [word for flag, value in options.items() for word in (f"--{flag}", str(value))]
    start = perf_counter()
    subprocess.run([sys.executable, "-m", "tutelage", "inference", work.model, source, *flags], check=True)
    seconds = perf_counter() - start
    return seconds, [json.loads(line) for line in output.read_bytes().splitlines()]


if __name__ == "__main__":
    main()
