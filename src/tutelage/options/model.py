import shlex
from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, Field, SecretStr, field_validator

from tutelage.errors import InputError
from tutelage.options.base import Options


class ModelOptions(Options):
    is_instruct_finetuned: bool | None = None
    """True gives the Alpaca template to a decoder-only model that has none. Worked out by default."""
    model_path: str | Path | None = Field(None, validation_alias=AliasChoices("model_path", "model_path_or_repoid"))
    """The model's folder or hub name, where that is not its name."""
    num_gpus: int | None = Field(None, ge=0)
    """0 keeps to the CPU. By default training uses all GPUs, and so does sampling where that pays."""
    template_type: str | Path = "auto"
    """auto, alpaca, chatml, llama3, mistral, plain, or a Jinja file."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8", "int4"] = "auto"
    """auto is bf16 where the hardware has it, else fp32. int8 and int4 are for sampling only."""
    device: str = "auto"
    """cpu, cuda, cuda:N or mps. auto takes an accelerator if there is one."""
    revision: str | None = None
    """A branch, tag or commit of a hub model."""
    template_kwargs: dict[str, Any] | None = None
    """Variables for the chat template, such as enable_thinking. They are saved with a trained model."""
    base_url: str | None = None
    """A server that runs the model, such as http://127.0.0.1:8000/v1."""
    api_key: SecretStr | None = None
    """In Python only. By default OPENAI_API_KEY for OpenAI, and TUTELAGE_API_KEY for a base_url."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    allow_pickle: bool = False
    """Load weights that are a pickle (.bin) and not safetensors. torch then admits only tensors from it."""
    server_flags: str | None = None
    """Further flags for a vLLM or SGLang that is started for this model."""

    @field_validator("template_type", mode="before")
    @classmethod
    def _none_is_auto(cls, given: Any) -> Any:
        return "auto" if given is None else given

    @field_validator("server_flags")
    @classmethod
    def _are_the_users(cls, flags: str | None) -> str | None:
        names = {flag.partition("=")[0].replace("_", "-") for flag in shlex.split(flags or "")}
        if ours := names & {"--dtype", "--host", "--port", "--served-model-name", "--api-key", "--config"}:
            raise InputError(f"server_flags cannot set {min(ours)}. Use precision, or start the server yourself.")
        return flags

    @property
    def secret(self) -> str | None:
        return None if self.api_key is None else self.api_key.get_secret_value()

    def check_for(self, *, is_api: bool) -> None:
        on_a_server = ("num_gpus", "precision", "device", "server_flags")
        self.refuse_overruled(
            {
                "an API model": is_api
                and (*on_a_server, "model_path", "revision", "trust_remote_code", "allow_pickle"),
                "a base_url": self.base_url is not None and on_a_server,
                "a model that has no base_url": not is_api and self.base_url is None and ["api_key"],
            }
        )
        if is_api and self.template_type not in ("auto", "plain"):
            raise InputError("An API model's template is its server's. Set template_type to auto, or plain for none.")
