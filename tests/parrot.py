"""A tiny model that knows a few answers by heart, as a folder and in a real llama-server."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf
import httpx2
from safetensors.numpy import load_file
from tiny import byte_tokenizer, save_model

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


def write_gguf(folder, path):
    writer, tokens = gguf.GGUFWriter(path, "llama"), byte_tokenizer().get_vocab()
    writer.add_context_length(1024)
    writer.add_embedding_length(64)
    writer.add_feed_forward_length(64)
    writer.add_block_count(2)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(tokens, key=tokens.get))
    writer.add_token_types([gguf.TokenType.CONTROL] * 4 + [gguf.TokenType.NORMAL] * 256)
    writer.add_token_merges(["Ā Ā"])  # it needs one
    writer.add_bos_token_id(2)
    writer.add_eos_token_id(1)
    writer.add_add_bos_token(False)
    writer.add_chat_template(_TEMPLATE)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for name, weight in load_file(Path(folder, "model.safetensors")).items():
        if "q_proj" in name or "k_proj" in name:  # it rotates neighbours, where transformers rotates halves
            weight = weight.reshape(2, 2, 16, 64).swapaxes(1, 2).reshape(64, 64)
        writer.add_tensor(names.get_name(name, (".weight",)), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def llama_server(folder):
    write_gguf(folder, path := Path(folder).with_suffix(".gguf"))
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    flags = f"--offline --host 127.0.0.1 --port {port} -a parrot -t 1 -np 4 -c 4096 -ctk f32 -ctv f32 -fa off".split()
    command, url = [os.environ["TUTELAGE_TEST_LLAMA_SERVER"], "-m", path, *flags], f"http://127.0.0.1:{port}"
    log = path.with_suffix(".log")
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            while not _is_ready(url):
                assert process.poll() is None, log.read_text()
                time.sleep(0.05)
            yield url
        finally:
            process.kill()


def _is_ready(url):
    with suppress(httpx2.TransportError):
        return httpx2.get(f"{url}/health", trust_env=False).is_success
