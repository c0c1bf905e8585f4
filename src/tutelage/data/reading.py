"""The methods of `Data` that give its rows as training, sampling and grading read them."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from tutelage.data import answers, examples
from tutelage.data.base import BaseData
from tutelage.data.corpus import Corpus
from tutelage.data.examples import Conversation, Example
from tutelage.data.layout import PREDICT, Layout, how_to_map
from tutelage.data.tables import Row
from tutelage.errors import InputError
from tutelage.progress import say


class Reading(BaseData):
    def conversations(self) -> Iterator[Conversation]:
        """Whole conversations, to train on."""
        data_type, columns = self._layout.data_type, self._table.columns
        if data_type == "pretrain":
            raise InputError(
                f"{self.data_name} is plain text, with no prompts and answers. To learn it as it is, set the stage to "
                f"pretrain. {how_to_map(columns)}"
            )
        if data_type == "preference":
            is_labelled = self._layout.shape == "labelled"
            cure = 'drop the bad rows and pass data_type="sft"' if is_labelled else "name their column with response="
            raise InputError(f"{self.data_name} holds preferences. To fine-tune on the good answers, {cure}.")
        if data_type == "prompts":
            cure = "Leave out data_type." if self._declared_type else how_to_map(columns)
            if PREDICT in columns:
                cure = 'To train on the model\'s answers, use with_fields(response="predict") or --response predict.'
            raise InputError(f"{self.data_name} has only prompts, and no answers to train on. {cure}")
        return self._conversations(examples.read_for_training)

    def prompts(self) -> Iterator[Conversation]:
        """Conversations up to their final answer, which is withheld as the reference."""
        if (layout := self._layout).data_type == "pretrain":
            raise InputError(
                f"{self.data_name} is plain text, with no prompts. To use its text as prompts, pass "
                f"prompt={layout.parts['text'].columns[0]!r} (--prompt in a command), or a template around it."
            )
        return self._conversations(examples.read_prompt)

    def preferences(self, *, labelled: bool) -> Iterator[Conversation]:
        """Prompts with their `answers`: each marked good or bad if `labelled`, and otherwise two or more, in order."""
        layout = self._layout
        if layout.data_type != "preference" or layout.shape == ("ranking" if labelled else "labelled"):
            held = {"labelled": "answers marked good or bad (for kto)", "ranking": "rankings (for reward or dpo)"}
            other = "prompt, response and a true or false label" if labelled else "prompt, responses and ranking"
            raise InputError(
                f"{self.data_name} holds {held.get(layout.shape, f'{layout.data_type} rows')}, and this stage needs "
                f"the columns prompt, chosen and rejected, or {other}. It has: {', '.join(self._table.columns)}. "
                "Map them with prompt=, chosen= and rejected=, or choose another stage."
            )
        return (
            replace(self._conversation(index, row, example), answers=example["answers"], labels=example.get("labels"))
            for index, row, example in self._read(examples.read_preference)
        )

    def corpus(self, separator: str | None = None) -> Corpus:
        """Plain text as documents."""

        def texts() -> Iterator[str]:
            if self._layout.data_type != "pretrain":
                raise InputError(
                    f"{self.data_name} is not plain text. Name the column or template to read with text= (--text in "
                    f"a command). The columns are: {', '.join(self._table.columns)}."
                )
            return (example["text"] for _, _, example in self._read(examples.read_example))

        return Corpus(self.data_name, self._table, self.fields, texts, separator)

    def for_stage(self, stage: str) -> Iterator[Conversation]:
        """What a training stage reads of each row."""
        if stage in ("reward", "dpo", "kto"):
            return self.preferences(labelled=stage == "kto")
        return self.conversations() if stage == "sft" else self.openings()

    def openings(self) -> Iterator[Conversation]:
        """What a model goes on from: `prompts`, or for plain text each row's text."""
        if self.data_type != "pretrain":
            return self.prompts()
        return (self._conversation(*found) for found in self._read(examples.read_example))

    def answered(self) -> Iterator[tuple[Conversation, answers.Answers]]:
        """Each row's opening, and the answer to score: its `predict`, which may be several, else its own, if any."""
        for index, row, example in self._read(answers.read_answered):
            yield self._conversation(index, row, example), example["answers"]

    def say_what_is_scored(self) -> None:
        if notice := answers.notice(self._layout):
            say(notice)

    def understood(self) -> Iterator[Example]:
        """Each row in the normal form of its type, which needs no mapping to be read again."""
        return (example for _, _, example in self._read(examples.read_for_training))

    def _conversations(self, read: Callable[[Layout, Row], Example]) -> Iterator[Conversation]:
        return (self._conversation(*found) for found in self._read(read))

    def _conversation(self, index: int, row: Row, example: Example) -> Conversation:
        where = self._table.where(index)
        if "text" in example:
            if not example["text"]:
                raise InputError(f"{where}: the text is empty. Fill it in, or leave the row out.")
            return Conversation([{"role": "user", "content": example["text"]}], None, None, row, where, continued=True)
        tools, reference, calls = example.get("tools"), example.get("reference"), example.get("tool_calls")
        return Conversation(
            example["messages"], tools, reference, row, where, calls, is_mapped="response" in self.fields
        )
