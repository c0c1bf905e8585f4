"""Chats as templates get to see them."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Message = dict[str, Any]
Chat = Sequence[Mapping[str, Any]]
Tools = list[dict[str, Any]] | None


def protected(value: Any, protect: Callable[[str], str]) -> Any:
    """A copy made of JSON's types only, so that a template can reach no other object, with `protect` on its text."""
    if isinstance(value, str):
        return protect(str(value))
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, Mapping):
        return {protected(key, protect): protected(item, protect) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [protected(item, protect) for item in value]
    return protect(str(value))


def prepared(message: Mapping[str, Any], protect: Callable[[str], str]) -> Message:
    """A protected copy without empty fields: templates test for a field's presence, not for its value."""
    copy = {key: protected(value, protect) for key, value in message.items() if value and key != "weight"}
    copy.setdefault("content", "")
    if "reasoning_content" in copy:
        copy["thinking"] = copy["reasoning_content"]  # the other name that templates read
    return copy


def number_calls(messages: Sequence[Message]) -> None:
    """Give tool calls and their results the nine-character ids that some templates insist on."""
    count = 0
    unanswered: deque[str] = deque()
    for message in messages:
        if message["role"] == "tool" and unanswered:
            message["tool_call_id"] = unanswered.popleft()
        elif "tool_calls" in message:
            unanswered.clear()
            for call in message["tool_calls"]:
                count += 1
                call["id"] = f"call{count:05}"
                unanswered.append(call["id"])


def reasoning_and_content(message: Mapping[str, Any]) -> tuple[str, str]:
    """Reasoning comes in its own field, or in a <think> block that opens the content."""
    content = message["content"]
    if message.get("reasoning_content"):
        return message["reasoning_content"].strip(), content
    if content.lstrip().startswith("<think>") and "</think>" in content:
        reasoning, _, content = content.partition("</think>")
        return reasoning.lstrip().removeprefix("<think>").strip(), content.lstrip("\n")
    return "", content


def is_empty(chat: Sequence[Message]) -> bool:
    return not any(message["content"].strip() or "tool_calls" in message for message in chat)


def has_reasoning(messages: Sequence[Mapping[str, Any]]) -> bool:
    return any(message["role"] == "assistant" and reasoning_and_content(message)[0] for message in messages)
