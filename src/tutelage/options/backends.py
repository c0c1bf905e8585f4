from typing import Any, Literal

from pydantic import Field, NonNegativeFloat

from tutelage.options.base import Options

FOR_SERVERS = ("rpm", "tpm", "concurrency", "timeout")
FOR_API_MODELS = ("batch", "max_cost", "prices", "extra_body")
OUTSIDE_IDENTITY = {"backend", "num_processes", *FOR_SERVERS, *FOR_API_MODELS} - {"extra_body"}


class BackendOptions(Options):
    backend: Literal["auto", "native", "transformers", "serial", "deepspeed", "vllm", "sglang", "openai"] = "auto"
    """native is the built-in engine, deepspeed one on each GPU, transformers padded batches, serial one at a time."""
    num_processes: int | None = Field(None, ge=1, le=256)
    """For deepspeed on a CPU: how many engines."""
    rpm: float | None = Field(None, gt=0)
    """The most requests a minute. By default, what the server's replies state."""
    tpm: float | None = Field(None, gt=0)
    """The most tokens a minute. By default, what the server's replies state."""
    concurrency: int | None = Field(None, ge=1, le=1000)
    """The most requests in flight. Worked out by default."""
    timeout: float | None = Field(None, gt=0)
    """The seconds of silence after which a request is sent again. By default 600."""
    batch: bool = False
    """Use OpenAI's Batch API: half the price, within 24 hours."""
    max_cost: NonNegativeFloat | None = None
    """Stop before the job could cost more dollars than this. What was bought is kept."""
    prices: tuple[NonNegativeFloat, NonNegativeFloat] | None = None
    """Dollars for a million input and a million output tokens. By default, those that genai-prices lists."""
    extra_body: dict[str, Any] | None = None
    """Further fields for each request to an API model, such as reasoning_effort."""
