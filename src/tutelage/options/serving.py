from pydantic import Field, SecretStr

from tutelage.options.base import Options


class ServeOptions(Options):
    host: str = Field("127.0.0.1", min_length=1)
    """The address to listen on. Any but a loopback one needs a key."""
    port: int = Field(8000, ge=0, le=65535)
    """0 takes a free one."""
    key: SecretStr | None = None
    """What clients must send as their API key; in Python only. By default TUTELAGE_SERVE_KEY."""
    max_queue: int = Field(1024, ge=1)
    """The most answers that run or wait. Requests beyond it get a 429."""
    max_body: int = Field(4 << 20, ge=1)
    """The most bytes in a request."""
