"""What a server's error means: try again, give up on this request, or stop."""

import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2
import openai

from tutelage.errors import InputError, RunError

# What a request can raise. A reply that is no JSON is a ValueError.
CAUSES = (openai.APIError, httpx2.HTTPError, ValueError)
_SPENT = {"insufficient_quota", "billing_hard_limit_reached", "billing_not_active"}
_LONGEST_WAIT = 3600
_UNSENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)


class Failure(Exception):
    """This request gets no answer. Others may."""


class Rejection(Failure):
    """The server will not take the request as it is. `field` is the one that it names."""

    def __init__(self, message: str, field: str | None, is_unsupported: bool) -> None:
        super().__init__(message)
        self.field, self.is_unsupported = field, is_unsupported


class Setback(Failure):
    """The same request may succeed later."""

    def __init__(self, message: str, *, is_limit: bool = False, wait: float = 0, may_be_billed: bool = False) -> None:
        super().__init__(message)
        self.is_limit, self.wait, self.may_be_billed = is_limit, wait, may_be_billed


class Unreachable(Setback):
    """No connection was made."""


class Missing(InputError):
    """The server has no such model or path for this key."""


class Forbidden(Missing):
    """The key, or this prompt, is not allowed."""


class Unsupported(InputError):
    """An option that the server has refused."""


def meaning(error: Exception, url: str, key: str | None, key_cure: str) -> Exception:
    """Never with the key in it, as servers and HTTP libraries quote what they were sent."""
    if not isinstance(error, openai.APIStatusError):
        cause = error.__cause__ or error
        reason = printable(getattr(error, "message", "") if cause is error else "", key) or type(cause).__name__
        kind = Unreachable if isinstance(cause, _UNSENT) else Setback
        return kind(f"no whole reply came ({reason})", may_be_billed=kind is Setback)
    status = error.status_code
    body: dict[str, Any] = error.body if isinstance(error.body, dict) else {"message": error.body}
    said = printable(body.get("message") or body.get("detail") or error.response.reason_phrase, key)
    if status == 401:  # whose message holds a part of the key
        return InputError(f"{url} {'refused the API key' if key else 'needs an API key'}. {key_cure}")
    if status == 402 or _SPENT & {str(body.get("code")), str(body.get("type"))}:
        return RunError(f"The quota at {url} is spent: {said}. Add credit, then repeat the call.")
    if status in (403, 404, 405) or status < 400:
        return (Forbidden if status == 403 else Missing)(
            f"{url} answered {status}: {said}. Check the model's name, base_url and the key's rights."
        )
    is_passing = status in (408, 409, 429) or (status >= 500 and status != 501)
    if is_passing and not said.startswith("Request too large"):  # for a whole minute's tokens
        if (wait := _retry_after(error.response.headers)) > _LONGEST_WAIT:
            return RunError(f"{url} takes no requests for {wait / 3600:.1f} hours. Repeat the call then.")
        return Setback(f"{status}: {said}", is_limit=status == 429, wait=wait)
    is_unsupported = bool(re.search(r"(?i)unsupported|not support|unknown_param", f"{body.get('code')} {said}"))
    named = re.search(r"['\"`](\w+)['\"`]", said) if is_unsupported else None
    return Rejection(f"{status}: {said}", body.get("param") or (named[1] if named else None), is_unsupported)


def printable(said: Any, key: str | None = None) -> str:
    text = str(said).replace(key, "[key]") if key else str(said)
    return " ".join("".join(mark if mark.isprintable() else " " for mark in text[:400]).split()).rstrip(".")


def _retry_after(headers: httpx2.Headers) -> float:
    for name, read in (
        ("retry-after-ms", lambda text: float(text) / 1000),
        ("retry-after", float),
        ("retry-after", lambda text: parsedate_to_datetime(text).timestamp() - time.time()),
    ):
        with suppress(KeyError, ValueError):
            return max(0.0, read(headers[name]))
    return 0
