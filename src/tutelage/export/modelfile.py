"""The file from which Ollama makes a model."""

from tutelage.export.go_template import go_template
from tutelage.render import Renderer

# Tutelage's defaults, in place of Ollama's.
_SAMPLING = {"temperature": 0, "repeat_penalty": 1, "top_k": 0, "top_p": 1}
_LONGEST_CONTEXT = 8192  # Ollama reserves memory for all of it


def modelfile(
    gguf_name: str, renderer: Renderer, *, adds_bos: bool, context: int, system: str | None, stamp: str
) -> str | None:
    """None if Ollama could not be made to write the renderer's prompts."""
    is_quotable = system is not None and _is_quotable(system)
    start = renderer.tokenizer.bos_token if adds_bos else ""
    if (template := go_template(renderer, start, None if is_quotable else system)) is None:
        return None
    stops = [*renderer.tokenizer.convert_ids_to_tokens(renderer.stop_ids), *renderer.stop_texts]
    settings = _SAMPLING | {"num_ctx": min(context, _LONGEST_CONTEXT)}
    lines = [
        f"# {stamp}",
        f'FROM "./{gguf_name}"',
        f'TEMPLATE """{template}"""',
        *[f'SYSTEM """{system}"""'] * is_quotable,
        *(f'PARAMETER stop """{stop}"""' for stop in stops if _is_quotable(stop)),
        *(f"PARAMETER {name} {value}" for name, value in settings.items()),
    ]
    return "\n".join(lines) + "\n"


def ollama_difference(model_type: str, splitter: str | None) -> str | None:
    """Ollama has an older llama.cpp, and for some architectures an engine of its own."""
    if splitter == "qwen35" or (model_type == "qwen3" and splitter != "qwen2"):
        return "splits text into words by another rule than this model's"
    return "computes Gemma 3's attention in a way of its own" if model_type == "gemma3_text" else None


def _is_quotable(text: str) -> bool:
    """A Modelfile has no escapes."""
    return '"""' not in text and text == text.strip('"') and text.replace("\n", "").isprintable()
