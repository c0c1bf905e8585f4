"""Finding a model whose files are here on a server that the user has started."""

import os

from tutelage.engines.remote import RemoteEngine
from tutelage.errors import InputError
from tutelage.options import BackendOptions
from tutelage.remote.connection import Connection
from tutelage.remote.dialects import BY_OWNER


def engine_on(connection: Connection, name: str, location: str, options: BackendOptions) -> RemoteEngine:
    if not connection.dialect.scoring:
        raise InputError(
            f"{connection.url} is not vLLM, SGLang or Tutelage, and so gives no token ids. To use it with its own "
            "template, name the model openai:NAME."
        )
    if BY_OWNER.get(options.backend, connection.dialect) is not connection.dialect:
        raise InputError(f"{connection.url} is {connection.dialect.title}. Set backend to auto.")
    for field in ("id", "root"):
        for card in connection.models:
            served = str(card.get(field))
            if served == name or location == (os.path.realpath(served) if os.path.isabs(served) else served):
                return RemoteEngine(connection, card["id"], options)
    served = ", ".join(repr(each["id"]) for each in connection.models)
    raise InputError(
        f"{connection.url} serves {served}, and not {name!r}. If one is this model, give that name, and "
        f"model_path={location!r}."
    )
