"""The error for a model that a GGUF file would not reproduce."""

from tutelage.errors import InputError


def no_gguf(reason: str) -> InputError:
    return InputError(
        f"This model cannot be exported as gguf: {reason}. Export it as hf, and try llama.cpp's convert_hf_to_gguf.py "
        "on that folder."
    )
