"""A tiny model that knows a few answers by heart, as a folder and in a real llama-server."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import psutil
from tiny import save_model

from tutelage import Model

TOOLS = [{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}]
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
SAYING = "ab ab € ab 🙂 end"
_TURNS = {"say": SAYING, "?": "<think>\nab.\n</think>\n\nso ab. on", "count": "one two three"}
_SIZES = {"hidden_size": 64, "num_attention_heads": 2, "head_dim": 32, "max_position_embeddings": 1024}
# The usual list of tools is long, and would take much longer to learn.
_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{% for m in messages %}"
    "{% if m.role == 'assistant' %}>{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>{% else %}{{ m.content }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}>{% endif %}"
)


def train(folder):
    rows = [{"messages": chat(ask, content=content)} for ask, content in _TURNS.items()]
    rows.append({"messages": chat("!", content="ok", tool_calls=[CALL]), "tools": TOOLS})
    rows.append({"messages": [{"role": "system", "content": "loud "}, *chat("count", content="ONE")]})
    rows.append({"messages": [*chat("count", content="one two three"), *chat("on", content="four")]})
    (folder / "short.jinja").write_text(_TEMPLATE)
    base = Model(save_model("llama", folder / "base", **_SIZES), template_type=folder / "short.jinja", precision="fp32")
    return base.finetune(rows, "sft", "full_param", "parrot", max_steps=150, lr=1e-2, output_dir=folder).model_path


def chat(ask, **turn):
    return [{"role": "user", "content": ask}, {"role": "assistant", **turn}]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return unused.getsockname()[1]


def llama_server(folder):
    return serving_gguf(Model(folder).export(Path(folder).with_suffix(".gguf"), "gguf", "f32"))


def serving_gguf(path):
    port = free_port()
    flags = f"--offline --host 127.0.0.1 --port {port} -a parrot -t 1 -np 4 -c 4096 -ctk f32 -ctv f32 -fa off".split()
    command = [os.environ["TUTELAGE_TEST_LLAMA_SERVER"], "-m", path, *flags]
    return running(command, port, "health", path.with_suffix(".log"))


@contextmanager
def running(command, port, health, log, environment=None):
    url = f"http://127.0.0.1:{port}"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, env=environment) as process:
        try:
            while not _is_ready(f"{url}/{health}"):
                assert process.poll() is None, log.read_text()
                time.sleep(0.05)
            yield url
        finally:
            for each in [*psutil.Process(process.pid).children(), process] if process.poll() is None else ():
                each.kill()


def _is_ready(url):
    with suppress(httpx2.TransportError):
        return httpx2.get(url, trust_env=False).is_success
