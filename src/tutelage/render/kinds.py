"""Which template a model gets, and where its text comes from."""

from importlib.resources import files
from pathlib import Path
from typing import Any

from tutelage.errors import InputError, did_you_mean

BUILT_IN = ("alpaca", "chatml", "llama3", "mistral", "plain")
CONTROL_TOKENS = {  # The one that ends a turn comes last.
    "chatml": ("<|im_start|>", "<|im_end|>"),
    "llama3": ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
}


def choose_template(
    tokenizer: Any,
    template_type: str,
    *,
    encoder_decoder: bool,
    instructed: bool | None,
    training: bool,
    saved: str | None,
) -> str:
    """Resolve `template_type` to "own", the name of a built-in template or the path of a Jinja file."""
    if template_type != "auto":
        template_source(tokenizer, template_type)
        return template_type if template_type in ("own", *BUILT_IN) else str(_path(template_type))
    if saved:
        return saved
    if tokenizer.chat_template:
        return "own"
    return "alpaca" if not encoder_decoder and (instructed or training) else "plain"


def template_source(tokenizer: Any, kind: str) -> str:
    """The Jinja text of a template, without the final newline that Jinja ignores."""
    if kind == "own":
        return _own_source(tokenizer)
    if kind in BUILT_IN:
        return packaged(kind)
    try:
        return _path(kind).read_text(encoding="utf-8-sig").removesuffix("\n")
    except FileNotFoundError:
        names = ("auto", *BUILT_IN)
        raise InputError(
            f"template_type {kind!r} is neither a Jinja file nor one of {', '.join(names)}.{did_you_mean(kind, names)}"
        ) from None
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read the template file {kind!r}: {error}") from error


def packaged(name: str) -> str:
    return (files(__package__) / "templates" / f"{name}.jinja").read_text(encoding="utf-8").removesuffix("\n")


def _path(kind: str) -> Path:
    return Path(kind).expanduser().absolute()


def _own_source(tokenizer: Any) -> str:
    own = tokenizer.chat_template
    named = {name: text.removesuffix("\n") for name, text in (own if isinstance(own, dict) else {}).items()}
    if isinstance(own, str) and own:
        return own.removesuffix("\n")
    if "default" not in named:
        raise InputError(f"The tokenizer has no chat template. Set template_type to one of {', '.join(BUILT_IN)}.")
    if "tool_use" not in named:
        return named["default"]
    return "{% if tools %}\n" + named["tool_use"] + "{% else %}\n" + named["default"] + "{% endif %}"
