"""A job's limit: the seconds that its products take at the machine's peak, and its reading at the memory's speed."""

from itertools import count
from statistics import fmean
from typing import Any

import transformers

from benchmarks.workers.counting import Counter, Tokens
from benchmarks.workers.protocol import (
    GROUP,
    PPO_EPOCHS,
    ROLLOUT_TOKENS,
    Generation,
    Work,
    labelled,
    read_request,
    write_reply,
)
from benchmarks.workers.tokens import IGNORED, Example, example_of, model_class, pair_ids, prompt_ids


def main() -> None:
    request = read_request()
    machine, name = request["machine"], request["work"]["model"]
    config = transformers.AutoConfig.from_pretrained(name)
    model, tokenizer = model_class(config).from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    for weight in model.parameters():  # so that no side pays for a cold disk
        weight.view(-1)[::1024].sum()
    counter = Counter(model)
    if request["kind"] == "training":
        work = Work(**request["work"])
        steps = (work.rows[at : at + work.batch_size] for at in range(work.batch_size, len(work.rows), work.batch_size))
        seconds = fmean(_step(counter, tokenizer, work, rows, machine) for rows in steps)
    elif request["kind"] == "generation":
        job = Generation(**request["work"])
        prompts = [_opening(ids, config) for ids in job.prompts for _ in range(job.n)]
        size = request.get("weight_bytes") or _weight_bytes(counter, machine)
        seconds = counter.generation(prompts, request["lengths"], machine, size)
    else:
        seconds = counter.flops(_scored(request["work"], tokenizer)) / machine["peak_flops"]
    write_reply(seconds=seconds)


def _step(counter: Counter, tokenizer: Any, work: Work, rows: list[dict[str, str]], machine: dict[str, Any]) -> float:
    config, seconds, passes = counter.model.config, 0.0, 1
    rows = labelled(rows) if work.stage == "kto" else rows
    prompts = [work.prompt.format(**row) for row in rows]
    if work.stage in ("ppo", "grpo"):
        openings = [_opening(prompt_ids(tokenizer, each, config.is_encoder_decoder), config) for each in prompts]
        openings *= GROUP if work.stage == "grpo" else 1
        seconds = counter.generation(
            openings, [ROLLOUT_TOKENS] * len(openings), machine, _weight_bytes(counter, machine)
        )
        batch, passes = [], PPO_EPOCHS if work.stage == "ppo" else 1
        for own, each in zip(count(-1, -1), openings):
            ids = (*each.ids, *[own] * (ROLLOUT_TOKENS - 1))
            batch.append(Tokens(ids, range(len(each.ids) - 1, len(ids)), each.source))
    else:
        columns = ["summary", *["other"] * (work.stage in ("dpo", "reward"))]
        texts = [(prompt, row[column]) for prompt, row in zip(prompts, rows, strict=True) for column in columns]
        if work.stage == "reward":
            batch = [Tokens(tuple(pair_ids(tokenizer, *each)), [0]) for each in texts]
        else:
            batch = [_taught(example_of(tokenizer, *each, config.is_encoder_decoder)) for each in texts]
    reference = counter.flops(batch) * (work.stage in ("dpo", "kto", "ppo"))
    if work.stage == "kto":  # the model and the reference also score each prompt with another row's answer
        swapped = [(prompt, rows[at - 1]["summary"]) for at, prompt in enumerate(prompts)]
        strangers = [_taught(example_of(tokenizer, *each, config.is_encoder_decoder)) for each in swapped]
        reference = counter.flops([*batch, *strangers]) + counter.flops(strangers)
    return seconds + (passes * counter.flops(batch, work.algo, work.lora_rank) + reference) / machine["peak_flops"]


def _weight_bytes(counter: Counter, machine: dict[str, Any]) -> int:
    return 2 if machine["precision"] == "bf16" else counter.model.dtype.itemsize


def _opening(ids: list[int], config: Any) -> Tokens:
    return Tokens((0,), [0], tuple(ids)) if config.is_encoder_decoder else Tokens(tuple(ids), [len(ids) - 1])


def _taught(example: Example) -> Tokens:
    """An end token is never an input."""
    ids, labels = tuple(example["input_ids"]), example["labels"]
    if IGNORED not in labels:
        return Tokens((0, *labels[:-1]), range(len(labels)), ids)
    return Tokens(ids[:-1], [at - 1 for at, label in enumerate(labels) if label != IGNORED])


def _scored(work: dict[str, Any], tokenizer: Any) -> list[Tokens]:
    if work["job"] == "score":
        return [Tokens(tuple(pair_ids(tokenizer, *each)), [0]) for each in work["asked"]]
    if work["job"] == "perplexity":
        ids, window, stride = tokenizer.encode(work["text"], verbose=False), work["window"], work["stride"]
        parts = ((at, tuple(ids[at : at + window])) for at in range(0, len(ids) - window + stride, stride))
        return [Tokens(part, range(window - stride if at else 0, len(part))) for at, part in parts]
    batch = []
    for prompt, options in work["asked"]:
        ids = tokenizer.encode(prompt) if work["job"] == "choice" else prompt_ids(tokenizer, prompt, False)
        for option in options:
            own = (*ids, *tokenizer.encode(option, add_special_tokens=False)[:-1])
            batch.append(Tokens(own, range(len(ids) - 1, len(own))))
    return batch


if __name__ == "__main__":
    main()
