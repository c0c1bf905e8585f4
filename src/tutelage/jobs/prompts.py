"""Prompts as sampling and scoring both take them."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from tutelage.data import Conversation, Data
from tutelage.errors import InputError
from tutelage.network.forest import Branch
from tutelage.options import GenerateOptions
from tutelage.progress import counted, say
from tutelage.render import Rendered, Renderer
from tutelage.render.messages import Message, Tools


def conversations(prompts: Any) -> Iterable[Conversation]:
    if isinstance(prompts, Data):
        raise InputError("Give prompts here, as texts or chats. For a Data, use inference.")
    prompts = [prompts] if isinstance(prompts, str | dict) or not isinstance(prompts, Iterable) else list(prompts)
    if prompts and all(isinstance(prompt, dict) for prompt in prompts):  # one chat
        prompts = [prompts]
    for number, prompt in enumerate(prompts, 1):
        if not isinstance(prompt, str | list):
            raise InputError(f"Prompt {number} is a {type(prompt).__name__}. Give a string or a list of messages.")
        if isinstance(last := prompt[-1] if prompt else None, dict) and last.get("role") == "assistant":
            raise InputError(f"Prompt {number} ends with the assistant's turn. To continue a text, use raw=True.")
    rows = [{"messages": [{"role": "user", "content": each}] if isinstance(each, str) else each} for each in prompts]
    return Data("prompts", data_content=rows).prompts() if rows else ()


def with_texts(prompts: Any, given: Any, noun: str) -> tuple[list[Conversation], list[str]]:
    """Prompts, and the text that is given for each."""
    chats = list(conversations(prompts))
    texts: list[Any] = [given] if isinstance(given, str | dict) or not isinstance(given, Iterable) else list(given)
    if len(chats) != len(texts):
        raise InputError(
            f"Got {counted(len(chats), 'prompt')} and {counted(len(texts), noun)}. Give one prompt for each {noun}, "
            "repeating it where needed."
        )
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str):
            raise InputError(f"{noun.capitalize()} {number} is a {type(text).__name__}. Give a string.")
    return chats, texts


def as_asked(chat: Conversation, options: GenerateOptions) -> tuple[list[Message], Tools, bool]:
    """The messages and the tools once the options have filled them in, and whether they get no template."""
    messages, tools, raw = chat.messages, chat.tools or options.tools, options.raw or chat.continued
    if raw and ([message["role"] for message in messages] != ["user"] or tools):
        raise InputError("raw=True takes one text, but this is a chat. Leave raw out.")
    if options.system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": options.system}, *messages]
    return messages, tools, raw


def rendered_prompt(renderer: Renderer, chat: Conversation, options: GenerateOptions, limit: int | None) -> Rendered:
    messages, tools, raw = as_asked(chat, options)
    if raw:
        return renderer.raw_prompt(messages[0]["content"], limit=limit, literal=not options.raw)
    return renderer.prompt(messages, tools, limit=limit)


def branch_of(rendered: Rendered) -> Branch:
    source = None if rendered.source is None else np.array(rendered.source, np.int64)
    return Branch(np.array(rendered.tokens, np.int64), source, np.flatnonzero(rendered.trained))


def say_truncated(count: int) -> None:
    if count:
        say(f"{counted(count, 'prompt')} lost the middle to fit the model's context.")
