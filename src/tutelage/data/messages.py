"""OpenAI's and ShareGPT's messages, tool calls and tools, in the one form that chat templates take."""

import re
from typing import Any

from tutelage.data.values import RowError, as_list, as_text, is_blank, structured
from tutelage.errors import did_you_mean

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response"], "tool"),
}
_MESSAGES_AS_JSON = re.compile(r'\[\s*\{\s*"(role|from|content|value)"|\{\s*"(role|from)":\s*"(assistant|gpt)"')
TEXT_ONLY = "Tutelage reads only text, not images, audio or video"


def messages_in(value: Any) -> list[Message] | None:
    """The messages in a field that may hold either text or messages; None if it holds none."""
    if isinstance(value, str):
        if value[:1] not in "[{" or not _MESSAGES_AS_JSON.match(value):
            return None
        try:
            value = structured(value, "")
        except RowError:
            return None
    items = [value] if isinstance(value, dict) else value
    if not (isinstance(items, list) and items and isinstance(first := items[0], dict)):
        return None
    has_speaker = str(first.get("role") or first.get("from")).lower() in _ROLES
    return read_messages(items) if has_speaker and first.keys() & {"content", "value", "tool_calls"} else None


def read_messages(value: Any) -> list[Message]:
    return [_message(item, number) for number, item in enumerate(as_list(value, "the messages"), 1)]


def _message(item: Any, number: int) -> Message:
    if type(item) is dict and len(item) == 2 and type(content := item.get("content")) is str:
        role = item.get("role")
        if role in ("user", "assistant", "system"):  # in normal form already, as most are
            return {"role": role, "content": content}
    if isinstance(item, str) and item.startswith("{"):
        item = structured(item, f"message {number}")
    if not isinstance(item, dict) or not (speaker := item.get("role") or item.get("from")):
        raise RowError(f'message {number} must be like {{"role": "user", "content": "..."}}, not {item!r:.60}.')
    speaker = str(speaker).strip().lower()
    if speaker not in _ROLES:
        raise RowError(
            f"message {number} has the role {speaker!r}.{did_you_mean(speaker, _ROLES)} "
            "Use system, user, assistant or tool."
        )
    if item.get("images") or item.get("audio"):
        raise RowError(f"message {number} has an attachment. {TEXT_ONLY}; leave the row out.")
    content = item.get("content")
    if content is None:
        content = item.get("value")
    calls = item.get("tool_calls") or item.get("function_call")
    if speaker == "function_call":
        content, calls = "", content
    elif content is None and not calls and not item.keys() & {"content", "value"}:
        raise RowError(f"message {number} has no 'content', only {', '.join(map(repr, item))}. Rename its text.")
    message: Message = {"role": _ROLES[speaker], "content": content if isinstance(content, str) else _text(content)}
    if calls:
        calls = structured(calls, "a tool call")
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if len(item) > 2:
        if reasoning := item.get("reasoning_content") or item.get("reasoning") or item.get("thinking"):
            message["reasoning_content"] = as_text(reasoning)
        message |= {key: item[key] for key in ("name", "tool_call_id", "weight") if item.get(key) is not None}
        if message.get("weight", 1) not in (0, 1):
            raise RowError(f"message {number} has the weight {message['weight']!r}. Use 0 (no loss) or 1.")
    return message


def _text(content: Any) -> str:
    """Join OpenAI's content parts. Other lists and dicts, such as a tool's result, become JSON."""
    if not (isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)):
        return as_text(content)
    for part in content:
        if re.search("image|audio|video|^(input_)?file$", str(part["type"])):
            raise RowError(f"a message has a part of type {part['type']!r}. {TEXT_ONLY}; leave the row out.")
    if all(isinstance(part.get("text"), str) for part in content):
        return "".join(part["text"] for part in content)
    raise RowError("a message has content parts without 'text'. Give its content as text and its calls as tool_calls.")


def _function(item: Any, what: str) -> dict[str, Any]:
    item = structured(item, what)
    function = item.get("function") or item if isinstance(item, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise RowError(f"{what} needs the function's 'name', and {item!r:.60} has none. Repair or delete the row.")
    return function


def _tool_call(call: Any) -> dict[str, Any]:
    function = _function(call, "a tool call")
    given = function.get("arguments", function.get("parameters"))
    arguments = {} if is_blank(given) else structured(given, "a tool call's arguments")
    if not isinstance(arguments, dict):
        raise RowError(f"the arguments of {function['name']!r} must be a JSON object, not {arguments!r:.60}.")
    identifier = {"id": call["id"]} if isinstance(call, dict) and call.get("id") else {}
    return {**identifier, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def read_tools(value: Any) -> list[dict[str, Any]]:
    return [{"type": "function", "function": _function(tool, "a tool")} for tool in as_list(value, "the tools")]
