"""Messages and answers as OpenAI's protocol writes them."""

import json
from collections.abc import Sequence
from typing import Any

from tutelage.render.messages import Message, number_calls, reasoning_and_content

Json = dict[str, Any]
_REASONS = dict.fromkeys(["length", "model_length", "max_tokens"], "length")
_REASONS |= dict.fromkeys(["content_filter", "error", "abort", "insufficient_system_resource"], "error")


def sent_messages(messages: Sequence[Message]) -> list[Json]:
    """Each result of a tool must name its call, whose arguments are JSON text."""
    kept = ("role", "content", "name", "tool_call_id", "tool_calls")
    sent = [{key: each[key] for key in kept if key in each} for each in messages]
    for message in sent:
        if "tool_calls" in message:
            message["tool_calls"] = list(map(sent_call, message["tool_calls"]))
    calls = [call for message in sent for call in message.get("tool_calls", ())]
    if not all("id" in call for call in calls) or any(m["role"] == "tool" and "tool_call_id" not in m for m in sent):
        number_calls(sent)
    return sent


def sent_call(call: Json) -> Json:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


def text_of(choice: Json) -> str:
    message = choice.get("message") or choice.get("delta") or {}
    content = choice.get("text") or message.get("content") or message.get("refusal") or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def read_choice(choice: Json) -> Json:
    """The fields of a `Completion`, and `likeliest`: the tokens that the answer could have begun with."""
    message, text, reasoning = choice.get("message") or {}, text_of(choice), None
    if "message" in choice:
        reasoning = message.get("reasoning_content") or message.get("reasoning")
        if text.lstrip().startswith("<think>") and "</think>" not in text:  # cut off while thinking
            text += "</think>"
        reasoning, text = reasoning_and_content({"content": text, "reasoning_content": reasoning})
    calls = []
    for call in message.get("tool_calls") or ():
        if arguments := _object_in(call["function"].get("arguments") or "{}"):
            calls.append(
                {"type": "function", "function": {"name": call["function"]["name"], "arguments": arguments[0]}}
            )
        else:  # a broken call stays text
            text += json.dumps(call["function"], ensure_ascii=False)
    reason = _REASONS.get(choice.get("finish_reason") or "", "stop")
    answer = {"text": text, "finish_reason": reason, "reasoning": reasoning or None, "tool_calls": calls or None}
    if reason == "error":
        answer["error"] = f"the server ended the answer with {choice['finish_reason']}"
    elif choice.get("message", choice.get("text")) is None:
        answer |= {"finish_reason": "error", "error": "the reply has no message"}
    return answer | _logprobs_in(choice.get("logprobs") or {})


def _object_in(arguments: Any) -> list[Json]:
    try:
        found = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        return []
    return [found] if isinstance(found, dict) else []


def _logprobs_in(logprobs: Json) -> Json:
    if tokens := logprobs.get("content"):
        likeliest = [[each["token"], each["logprob"]] for each in tokens[0].get("top_logprobs") or ()]
        sizes = [len(each["token"]) for each in tokens]
        return {"logprobs": [each["logprob"] for each in tokens], "sizes": sizes, "likeliest": likeliest}
    if values := logprobs.get("token_logprobs"):
        likeliest = list(map(list, ((logprobs.get("top_logprobs") or [{}])[0] or {}).items()))
        return {"logprobs": values, "sizes": list(map(len, logprobs.get("tokens") or ())), "likeliest": likeliest}
    return {}
