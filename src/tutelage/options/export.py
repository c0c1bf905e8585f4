from typing import Literal

from tutelage.options.base import Options


class ExportOptions(Options):
    format: Literal["hf", "gguf"] = "hf"
    """hf is a transformers folder, with any adapter merged in. gguf is for llama.cpp and Ollama."""
    quantization: Literal["f32", "f16", "q8_0", "q4_0"] | None = None
    """For gguf. By default f16."""
    forced_rewrite: bool = False
    """Replace an earlier export of another model, once this one has succeeded."""


class PushOptions(Options):
    private: bool = True
    """Make a new repository private, and refuse one that is public."""
