import os
import subprocess
from pathlib import Path

import httpx2
import pytest
from exportable import CHATS, saved_with, turns
from parrot import SAYING, free_port, running

from tutelage import Data, Model

# As Mistral's later templates do, it puts the system message into the last question.
LATE_SYSTEM = (
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}"
    "{% if loop.last and messages[0].role == 'system' %}({{ messages[0].content | trim }}){% endif %}"
    '"""{{ m.role }} {{ "{{" }}\t{{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}>{% endif %}'
)


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Creates a model from an export, and gives the function that chats with it."""
    if not (program := os.environ.get("TUTELAGE_TEST_OLLAMA")):
        pytest.skip("needs Ollama")
    home, port = tmp_path_factory.mktemp("ollama"), free_port()
    environment = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "PATH": os.environ["PATH"]}
    environment |= {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "OLLAMA_MAX_LOADED_MODELS": "1"}

    def create(modelfile):
        command = [program, "create", "tried", "-f", modelfile]
        made = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
        assert made.returncode == 0, made.stderr
        return ask

    def ask(messages, **more):
        body = {"model": "tried", "messages": messages, "stream": False, "options": {"num_thread": 1}, **more}
        reply = httpx2.post(f"{url}/api/chat", json=body, trust_env=False, timeout=60)
        assert reply.is_success, reply.text
        return reply.json()

    with running([program, "serve"], port, "api/version", home / "log", environment) as url:
        yield create


def their_prompt(ask, messages):
    return ask(messages, _debug_render_only=True)["_debug_info"]["rendered_template"]


@pytest.mark.parametrize("template", ["alpaca", "chatml", "llama3", "mistral", "plain", "own.jinja"])
def test_ollama_writes_our_prompts(ollama, tmp_path, template):
    Path("own.jinja").write_text(LATE_SYSTEM)
    folder = saved_with(tmp_path / "base", "llama", "llama-bpe", max_position_embeddings=512)
    model = Model(folder, template_type=template)
    ask, renderer = ollama(model.export("out", "gguf") / "Modelfile"), model._opened().renderer
    for messages in CHATS:
        assert "<s>" + their_prompt(ask, messages) == renderer.tokenizer.decode(renderer.prompt(messages).tokens)


def test_ollama_gives_the_same_answer_by_default(ollama, parrot_folder):
    model = Model(parrot_folder)
    reply = ollama(model.export("my parrot.gguf", "gguf").with_suffix(".Modelfile"))(turns("say"))
    assert (reply["message"]["content"], reply["done_reason"]) == (SAYING, "stop")
    assert reply["prompt_eval_count"] == len(model._opened().renderer.prompt(turns("say")).tokens)


@pytest.mark.parametrize("system", [' Say "a"\n# {{ .System }} ', 'A """\nPARAMETER seed 1\n\t{{ . }} \\ "'])
def test_the_trained_system_prompt_stays_text(ollama, tiny, system):
    rows = Data("rows", data_content=[{"prompt": "a", "response": "b"}], system=system)
    tuned = tiny().finetune(rows, max_steps=1)
    ask = ollama(tuned.export("out", "gguf") / "Modelfile")
    assert their_prompt(ask, turns("hi")) == f"{system}\n\nhi"
    assert their_prompt(ask, [{"role": "system", "content": "Other"}, *turns("hi")]) == "Other\n\nhi"


def test_a_template_that_counts_turns_gets_no_modelfile(tiny, capsys):
    Path("own.jinja").write_text("{% for m in messages %}{{ loop.index }}. {{ m.content }}{{ eos_token }}{% endfor %}")
    folder = tiny(template_type="own.jinja").export("out", "gguf")
    assert sorted(each.name for each in folder.iterdir()) == ["README.md", "model.gguf", "tutelage.json"]
    assert "No Modelfile" in capsys.readouterr().err


@pytest.mark.parametrize(("tokenizer", "differs"), [("qwen2", False), ("smollm", True)])
def test_the_export_says_where_ollama_differs(tmp_path, capsys, tokenizer, differs):
    Model(saved_with(tmp_path / "base", "qwen3", tokenizer)).export("out", "gguf")
    assert ("its answers may differ" in capsys.readouterr().err) == differs
