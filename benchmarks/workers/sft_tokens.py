"""The job's tokens and labels, made without Tutelage, so that equal losses check its renderer too."""

from typing import Any

from benchmarks.workers.protocol import Work

IGNORED = -100
Example = dict[str, list[int]]


def tokenized_steps(work: Work, tokenizer: Any, encoder_decoder: bool) -> list[list[Example]]:
    """The examples of each step. Only an answer and its end token carry loss."""
    tokenize = _input_and_target if encoder_decoder else _chat
    examples = [tokenize(tokenizer, work.prompt.format(**row), row["summary"]) for row in work.rows]
    return [examples[start : start + work.batch_size] for start in range(0, len(examples), work.batch_size)]


def _chat(tokenizer: Any, prompt: str, answer: str) -> Example:
    # The answer is appended, not rendered: a template may put a newline after the end token, which is never sampled.
    messages = [{"role": "user", "content": prompt}]
    prompt_ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    answer_ids = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
    return {"input_ids": prompt_ids + answer_ids, "labels": [IGNORED] * len(prompt_ids) + answer_ids}


def _input_and_target(tokenizer: Any, prompt: str, answer: str) -> Example:
    # The prompt's trailing space belongs to the answer's first token.
    return {"input_ids": tokenizer.encode(prompt.rstrip(" ")), "labels": tokenizer.encode(answer)}
