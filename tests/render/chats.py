"""Tokenizers, templates and short ways to write chats for the renderer's tests."""

from functools import cache
from itertools import groupby

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tutelage.render import Renderer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
T5 = "google/flan-t5-small"
BART = "facebook/bart-large-cnn"

TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Today's weather", "parameters": {}}}]

# Keeps reasoning only in the final turn, and has a switch for it.
THINKING = """
{%- for m in messages %}
    {{- "<|im_start|>" ~ m.role ~ "\\n" }}
    {%- if m.role == "assistant" and loop.last %}
        {{- "<think>\\n" ~ m.reasoning_content | default("") ~ "\\n</think>\\n\\n" }}
    {%- endif %}
    {{- m.content ~ "<|im_end|>\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- "<|im_start|>assistant\\n" ~ ("<think>\\n\\n</think>\\n\\n" if enable_thinking is false else "") }}
{%- endif %}
"""

# Opens the reasoning in its prompt, and removes it from every finished turn.
ALWAYS_THINKING = """
{%- for m in messages %}
    {{- "<|im_start|>" ~ m.role ~ "\\n" ~ m.content.split("</think>")[-1].lstrip() ~ "<|im_end|>" }}
{%- endfor %}
{{- "<|im_start|>assistant\\n<think>\\n" if add_generation_prompt }}
"""

# Shows tools itself, wants ids, drops text beside a call and ends a call with another token.
CALLING = """
{{- "tools: " ~ tools ~ "\\n" if tools }}
{%- for m in messages %}
    {{- "<|im_start|>" ~ m.role ~ "\\n" }}
    {%- if m.tool_calls %}
        {{- m.tool_calls[0].id + " " + m.tool_calls[0].function | tojson ~ "<|call|>" }}
    {%- else %}
        {{- (m.tool_call_id + " " if m.role == "tool" else "") ~ m.content ~ "<|im_end|>" }}
    {%- endif %}
{%- endfor %}
{{- "<|im_start|>assistant\\n" if add_generation_prompt }}
"""


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def call(text="", **arguments):
    return assistant(text, tool_calls=[{"type": "function", "function": {"name": "weather", "arguments": arguments}}])


def result(text):
    return {"role": "tool", "content": text}


@cache
def hub_tokenizer(name):
    """Shared between tests, so it must not be given new tokens."""
    return AutoTokenizer.from_pretrained(name)


@cache
def hub_renderer(name, kind):
    return Renderer(hub_tokenizer(name), kind, decoder_prefix={T5: [0], BART: [2, 0]}.get(name))


def sentencepiece(template=None):
    """A small tokenizer in Llama 2's style: it adds a BOS, and a space before a text's first word."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    alphabet = [*map(chr, range(33, 127)), "\n"]
    trainer = trainers.BpeTrainer(
        special_tokens=["<unk>", "<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(["a Hello there, the answer is yes"], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>")
    if template:
        tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<|call|>"], special_tokens=True)
        tokenizer.add_tokens(["<think>", "</think>"])
        tokenizer.chat_template = template
    return tokenizer


def text_of(renderer, ids):
    return renderer.tokenizer.decode(ids)


def target_runs(example):
    """Each run of trained tokens, as its start and its ids."""
    runs = [list(run) for trained, run in groupby(range(len(example.tokens)), example.trained.__getitem__) if trained]
    return [(run[0], [example.tokens[index] for index in run]) for run in runs]


def targets(renderer, examples):
    return [text_of(renderer, ids) for example in examples for _, ids in target_runs(example)]
