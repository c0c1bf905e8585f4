"""A job's tokens and labels, made without Tutelage, so that equal results check its renderer too."""

from typing import Any

import transformers

from benchmarks.workers.protocol import Work

IGNORED = -100
Example = dict[str, list[int]]


def tokenized_steps(work: Work, tokenizer: Any, encoder_decoder: bool) -> list[list[Example]]:
    """The examples of each step. Only an answer and its end token carry loss."""
    examples = [example_of(tokenizer, work.prompt.format(**row), row["summary"], encoder_decoder) for row in work.rows]
    return [examples[start : start + work.batch_size] for start in range(0, len(examples), work.batch_size)]


def prompt_ids(tokenizer: Any, prompt: str, encoder_decoder: bool) -> list[int]:
    if encoder_decoder or not tokenizer.chat_template:
        return tokenizer.encode(prompt.rstrip(" "))  # a trailing space belongs to the answer's first token
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def pair_ids(tokenizer: Any, prompt: str, answer: str) -> list[int]:
    return tokenizer.encode(prompt, answer)


def model_class(config: Any) -> Any:
    if config.architectures[0].endswith("ForSequenceClassification"):
        return transformers.AutoModelForSequenceClassification
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def example_of(tokenizer: Any, prompt: str, answer: str, encoder_decoder: bool) -> Example:
    ids = prompt_ids(tokenizer, prompt, encoder_decoder)
    answer = " " * (prompt.endswith(" ") and not tokenizer.chat_template and not encoder_decoder) + answer
    if encoder_decoder:
        return {"input_ids": ids, "labels": tokenizer.encode(answer)}
    # The answer is appended, not rendered: a template may put a newline after the end token, which is never sampled.
    answer_ids = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
    return {"input_ids": ids + answer_ids, "labels": [IGNORED] * len(ids) + answer_ids}
