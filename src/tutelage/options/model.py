from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, Field

from tutelage.options.base import Options


class ModelOptions(Options):
    is_instruct_finetuned: bool | None = None
    """True gives the Alpaca template to a decoder-only model that has none. Worked out by default."""
    model_path: str | Path | None = Field(None, validation_alias=AliasChoices("model_path", "model_path_or_repoid"))
    """The model's folder or hub name, where that is not its name."""
    num_gpus: int | None = Field(None, ge=0, le=1)
    """0 keeps to the CPU and 1 asks for a GPU. A model runs on one device."""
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
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
