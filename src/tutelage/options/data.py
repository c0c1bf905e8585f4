from typing import Literal

from tutelage.options.base import Options


class DataOptions(Options):
    prompt: str | None = None
    """The column that holds the prompt, or a template with {column} placeholders."""
    response: str | None = None
    """The column or template for the answer."""
    system: str | None = None
    """The column or template for the system message, or a fixed one."""
    reasoning: str | None = None
    """The column or template for the reasoning before the answer."""
    chosen: str | None = None
    """The column or template for the better of two answers."""
    rejected: str | None = None
    """The column or template for the worse of two answers."""
    text: str | None = None
    """The column or template for plain text."""
    split: str | None = None
    """One split of a folder or a hub data set, or one sheet of a workbook."""
    encoding: str | None = None
    """Of CSV, JSON and text files that are not UTF-8, such as cp1252 or utf-16."""
    data_type: Literal["pretrain", "sft", "preference", "prompts"] | None = None
    """What the rows are for. By default it is told from their fields."""
