import copy
import json

import pytest
from render.chats import (
    ALWAYS_THINKING,
    CALLING,
    SMOL,
    THINKING,
    TOOLS,
    assistant,
    call,
    hub_renderer,
    result,
    sentencepiece,
    system,
    target_runs,
    targets,
    text_of,
    user,
)

from tutelage.errors import InputError
from tutelage.render import Renderer, has_reasoning

REASONED = [user("Q1"), assistant("A1", reasoning_content="R1"), user("Q2"), assistant("A2", reasoning_content="R2")]


def test_tools_that_a_template_ignores_are_written_into_the_text():
    renderer = hub_renderer(SMOL, "own")
    chat = [
        system("Help."),
        user("Rain?"),
        call("Wait.", city="Köln"),
        result("wet"),
        result("cold"),
        assistant("Yes."),
    ]
    [example] = renderer.examples(chat, TOOLS, limit=999)
    called = 'Wait.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>'
    assert targets(renderer, [example]) == [called + "<|im_end|>", "Yes.<|im_end|>"]
    text = text_of(renderer, example.tokens)
    assert text.startswith(
        f"<|im_start|>system\nHelp.\n\nYou can call these functions:\n<tools>\n{json.dumps(TOOLS[0])}"
    )
    assert "user\n<tool_response>\nwet\n</tool_response>\n<tool_response>\ncold\n</tool_response><|im_end|>" in text
    assert renderer.answer(renderer.prompt(chat[:2], TOOLS), target_runs(example)[0][1]) == (called, None)


def test_a_templates_own_tool_format_is_used():
    renderer = Renderer(sentencepiece(CALLING), "own")
    chat = [user("Rain?"), call(city="Rome"), result("wet"), assistant("Yes.")]
    untouched = copy.deepcopy(chat)
    [example] = renderer.examples(chat, [{**TOOLS[0], "note": "<|call|>"}], limit=999)
    assert targets(renderer, [example]) == [
        'call00001 {"name": "weather", "arguments": {"city": "Rome"}}<|call|>',
        "Yes.<|im_end|>",
    ]
    assert "'note': '<|call|>'" in text_of(renderer, example.tokens)
    assert "tool\ncall00001 wet" in text_of(renderer, example.tokens)
    assert renderer.tokenizer.convert_ids_to_tokens(renderer.stop_ids) == ["<|im_end|>", "<|call|>", "</s>"]
    assert example.tokens.count(renderer.stop_ids[1]) == 1
    assert chat == untouched
    with pytest.raises(InputError, match="would drop the text"):
        renderer.examples([user("Rain?"), call("Wait.", city="Rome")], TOOLS, limit=999)


def test_real_tool_chats_lose_nothing(test_data):
    renderer = hub_renderer(SMOL, "own")
    makers = {"human": user, "gpt": assistant, "observation": result}
    for row in json.loads((test_data / "formats" / "glaive_toolcall_en_demo.json").read_text(encoding="utf-8")):
        tools = [{"type": "function", "function": function} for function in json.loads(row["tools"] or "[]")]
        chat = [
            makers[turn["from"]](turn["value"])
            if turn["from"] in makers
            else assistant("", tool_calls=[{"type": "function", "function": json.loads(turn["value"])}])
            for turn in row["conversations"]
        ]
        examples = renderer.examples(chat, tools, limit=8192)
        text = text_of(renderer, examples[-1].tokens)
        assert len(targets(renderer, examples)) == sum(message["role"] == "assistant" for message in chat)
        assert all(tool["function"]["name"] in text for tool in tools)
        assert all(message["content"] in text for message in chat)


def test_system_messages_without_a_place_join_the_next_question():
    renderer = Renderer(sentencepiece(), "mistral")
    prompt = renderer.prompt([user("Q1"), assistant("A1"), system("S"), user("Q2")])
    assert text_of(renderer, prompt.tokens) == "<s>[INST] Q1 [/INST] A1</s>[INST] S\n\nQ2 [/INST]"


def test_a_template_that_forgets_earlier_turns_is_refused():
    template = "{{ messages[-1].content if add_generation_prompt else messages[-2].content ~ messages[-1].content }}"
    with pytest.raises(InputError, match="earlier turns"):
        Renderer(sentencepiece(template), "own").prompt(REASONED[:3])


@pytest.mark.parametrize(("template", "opening"), [(THINKING, "<think>\n"), (ALWAYS_THINKING, "")])
def test_turns_branch_where_the_template_rewrites_earlier_ones(template, opening):
    renderer = Renderer(sentencepiece(template), "own")
    first, second = renderer.examples(REASONED, limit=999)
    assert targets(renderer, [first, second]) == [f"{opening}R{n}\n</think>\n\nA{n}<|im_end|>" for n in (1, 2)]
    prompt = renderer.prompt(REASONED[:3])
    [(start, ids)] = target_runs(second)
    assert second.tokens[:start] == prompt.tokens
    assert "R1" not in text_of(renderer, prompt.tokens)
    assert renderer.answer(prompt, ids) == ("A2", "R2")
    never_closed = ids[: ids.index(renderer.tokenizer.convert_tokens_to_ids("</think>"))]
    assert renderer.answer(prompt, never_closed) == ("", "R2")


def test_reasoning_inside_the_content_is_not_lost():
    renderer = Renderer(sentencepiece(ALWAYS_THINKING), "own")
    chat = [user("Q"), assistant("<think>R</think>\nA")]
    assert has_reasoning(chat)
    assert targets(renderer, renderer.examples(chat, limit=999)) == ["R\n</think>\n\nA<|im_end|>"]


def test_reasoning_trains_on_a_template_without_it():
    renderer = hub_renderer(SMOL, "own")
    [example] = renderer.examples(REASONED[:2], limit=999)
    assert renderer.answer(renderer.prompt(REASONED[:1]), target_runs(example)[0][1]) == ("A1", "R1")


def test_data_without_reasoning_trains_the_non_thinking_mode():
    renderer = Renderer(sentencepiece(THINKING), "own")
    chat = [user("Q"), assistant("A")]
    [example] = renderer.examples(chat, limit=999)
    assert renderer.answer(renderer.prompt(chat[:1]), target_runs(example)[0][1]) == ("A", None)

    renderer.match_thinking(has_reasoning(chat))
    assert renderer.template_kwargs == {"enable_thinking": False}
    assert targets(renderer, renderer.examples(chat, limit=999)) == ["A<|im_end|>"]
    assert text_of(renderer, renderer.prompt(chat[:1]).tokens).endswith("<think>\n\n</think>\n\n")
    with pytest.raises(InputError, match="thinking mode is off"):
        renderer.examples(REASONED, limit=999)


def test_the_users_choice_of_mode_wins():
    renderer = Renderer(sentencepiece(THINKING), "own", template_kwargs={"enable_thinking": True})
    renderer.match_thinking(False)
    assert renderer.template_kwargs == {"enable_thinking": True}
