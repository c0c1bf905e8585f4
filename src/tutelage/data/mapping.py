"""The fields that the user mapped, as a dict from role to column or template."""

from tutelage.errors import InputError

# The roles, by ProgressGym's keys for them.
KEYS = {role: role for role in ("prompt", "response", "system", "history", "chosen", "rejected", "reasoning", "tools")}
KEYS |= {"query": "input", "kto_tag": "label", "label": "label", "messages": "prompt"}
USUAL_COLUMNS = {
    "prompt": "instruction",
    "text": "instruction",
    "input": "input",
    "response": "output",
    "history": "history",
}


def given_fields(**fields: str | None) -> dict[str, str]:
    for role, source in fields.items():
        if not isinstance(source, str | None):
            raise InputError(f"{role}= must be a column's name or a template, not {source!r:.60}.")
    return {role: source for role, source in fields.items() if source is not None}


def merge_fields(old: dict[str, str], new: dict[str, str]) -> dict[str, str]:
    """The old mapping under the new, without the fields that the new one makes meaningless."""
    if "text" in new:
        return new
    stale = {"text"} if new else set()
    if "prompt" in new:
        stale.add("input")
    if "response" in new:
        stale |= {"chosen", "rejected", "reasoning"}  # that reasoning led to the old answer
    if new.keys() & {"chosen", "rejected"}:
        stale |= {"response", "reasoning"}
    return {role: source for role, source in old.items() if role not in stale} | new
