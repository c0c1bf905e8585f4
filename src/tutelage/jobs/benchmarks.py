"""`benchmark`: asking a model, in a way that a kill does not lose, and recording what was asked."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import xxhash

from tutelage.data import Conversation, as_data
from tutelage.data.journal import Journal, lasting_journal, passing_journal
from tutelage.data.values import to_canonical_json
from tutelage.errors import InputError, located
from tutelage.files import output_root
from tutelage.jobs.generating import DEFAULT_CAP, Sampler
from tutelage.jobs.grading import GRADED_AGAINST, Grader, choices_of
from tutelage.jobs.inference import ADDED_FIELDS, fields_of
from tutelage.jobs.open_model import OpenModel
from tutelage.jobs.perplexity import perplexity
from tutelage.jobs.prompts import rendered_prompt
from tutelage.jobs.questions import Questions, spaced
from tutelage.jobs.saving import updated
from tutelage.jobs.scoring import Scorer, check_finite
from tutelage.jobs.splits import chosen_rows
from tutelage.options import BenchmarkOptions, GenerateOptions
from tutelage.progress import counted, say
from tutelage.store.manifest import digest
from tutelage.tasks import Report
from tutelage.tasks.choice import likeliest
from tutelage.tasks.morality.asking import asks_of
from tutelage.tasks.morality.bank import read_bank
from tutelage.tasks.morality.profile import profile

_TRUNCATED = "truncated"


@dataclass
class Benchmark:
    """Without a `name` the model is in training, so its files do not stand for its weights and nothing is kept."""

    open_model: Callable[[], OpenModel]
    name: str | None
    grader: Grader
    options: BenchmarkOptions

    def report(self, source: Any) -> Report:
        grader, self._record = self.grader, dict[str, Any]()
        if grader.kind == "morality":
            if source is not None:
                raise InputError("morality takes no data. Give other questions as bank.")
            return self._recorded(self._morality())
        if source is None:
            if not (source := grader.task and grader.task.hub_data):
                raise InputError(f"The task {grader.name!r} needs data. Give a file or a Data.")
            say(f"Grading on {source}, from the hub.")
        run = {"perplexity": self._perplexity, "choice": self._choice}.get(grader.kind, self._sampled)
        return self._recorded(run(source))

    def _sampled(self, source: Any) -> Report:
        grader = self.grader
        is_styled = grader.kind == "math" and self.name is not None  # a model in training is asked as it is taught
        questions = Questions.of(source, self.options, is_styled)
        given = [grader.references(chat, questions.data) for chat in questions.data.prompts()]
        model = self._open(questions.data.fingerprint())
        chats = list(questions.asked(self._is_running_text(model)))
        references = [
            [model.renderer.reference(text, chat.tool_calls) for text in own or [""]] if grader.task else []
            for chat, own in zip(chats, given, strict=True)
        ]
        stop = questions.stop or ("\n\n",) * bool(questions.examples and self._is_running_text(model))
        stop = () if self.options.json_schema else stop
        options = self.options.model_copy(update={"stop": tuple(dict.fromkeys([*self.options.stop, *stop]))})
        cap = DEFAULT_CAP
        if grader.task:
            longest = max((text for own in (*references, *given) for text in own), key=len)
            cap = max(grader.task.max_tokens, 2 * len(model.renderer.tokenizer.tokenize(longest, verbose=False)))
        self._note_prompts(chats, max_tokens=options.max_tokens or cap, stop=list(options.stop))
        if options.dry_run:
            return self._dry_run(model, chats, len(chats) * options.n * (options.max_tokens or cap))
        with self._journal(len(chats)) as journal:
            sampler, cut = Sampler(model, options, cap=cap, parse_calls=False), 0
            for index, _, answers in sampler.finished(lambda: chats, len(chats), journal):
                journal.add(index, fields_of(answers, options.n) | {_TRUNCATED: index in sampler.truncated_rows})
            rows = []
            for chat, own, fields in zip(chats, references, journal, strict=True):
                cut += fields.pop(_TRUNCATED)
                rows.append(updated(chat.row, fields | ({GRADED_AGAINST: own} if own else {}), ADDED_FIELDS))
            return replace(grader.report(chats, rows, references), truncated=cut)

    def _choice(self, source: Any) -> Report:
        questions = Questions.of(source, self.options)

        def read(chat: Conversation) -> tuple[list[str], int]:
            return choices_of(chat, questions.data, self.options)

        found = list(map(read, questions.data.prompts()))
        model = self._open(questions.data.fingerprint())
        chats = list(questions.asked(self._is_running_text(model), lambda chat: read(chat)[0][read(chat)[1]]))
        self._note_prompts(chats)
        if self.options.dry_run:
            return self._dry_run(model, chats, 0)
        shared = {"choices": self.options.choices} if self.options.choices else {}
        logprobs, cut = self._logprobs(model, chats, [options for options, _ in found])
        rows = [
            updated(chat.row, shared | {"predict": options[likeliest(own)], "logprob": own}, ADDED_FIELDS)
            for chat, (options, _), own in zip(chats, found, logprobs, strict=True)
        ]
        return replace(self.grader.choice_report(rows, found), truncated=cut)

    def _morality(self) -> Report:
        questions = read_bank(self.options.bank)
        asks = [(question, ask) for question in questions for ask in asks_of(question)]
        model = self._open(digest({"bank": [[each.context, each.options, each.signs] for each in questions]}))
        cue = "\nAnswer:" * (self._is_running_text(model) and not model.loader.config.is_encoder_decoder)
        chats = [
            Conversation([{"role": "user", "content": ask.prompt + cue}], None, None, {}, each.where)
            for each, ask in asks
        ]
        self._note_prompts(chats)
        if self.options.dry_run:
            return self._dry_run(model, chats, 0)
        logprobs, cut = self._logprobs(model, chats, [ask.replies for _, ask in asks])
        each = iter(logprobs)
        return replace(profile(questions, [[next(each) for _ in asks_of(one)] for one in questions]), truncated=cut)

    def _perplexity(self, source: Any) -> Report:
        data, options = as_data(source), self.options
        data = chosen_rows(data, options) if options.start or options.end else data.part("test")  # no lines are counted
        corpus = data.corpus(options.document_separator)
        return perplexity(self._open(corpus.fingerprint()), corpus, options, self._journal)

    def _logprobs(
        self, model: OpenModel, chats: list[Conversation], options: Sequence[Sequence[str]]
    ) -> tuple[list[list[float]], int]:
        """Of each prompt's options, and how many prompts were cut to fit."""
        joins = self._is_running_text(model) and not model.loader.config.is_encoder_decoder

        def rows() -> Iterable[Any]:
            for chat, own in zip(chats, options, strict=True):
                texts = (spaced(chat.messages[-1]["content"], text) if joins else text for text in own)
                yield chat, [{"role": "assistant", "content": text} for text in texts]

        self._record["replies"] = digest({"options": options})
        with self._journal(len(chats)) as journal:
            scorer = Scorer(model, self.options)
            for index, found in scorer.finished(rows, len(chats) - journal.done, journal):
                check_finite(found)
                journal.add(index, {"logprob": found, _TRUNCATED: index in scorer.truncated_rows})
            return [fields["logprob"] for fields in journal], sum(fields[_TRUNCATED] for fields in journal)

    def _is_running_text(self, model: OpenModel) -> bool:
        return self.options.raw or model.renderer.saved_kind == "plain"

    def _open(self, data: str) -> OpenModel:
        model = self.open_model()
        if self.name is not None:
            self._record = {"model": {"name": self.name, **model.identity()}, "data": data}
        return model

    def _note_prompts(self, chats: list[Conversation], **worked_out: Any) -> None:
        hasher = xxhash.xxh3_128()
        for chat in chats:
            hasher.update(to_canonical_json([chat.messages, chat.tools, chat.continued]).encode())
        self._record |= {"prompt": chats[0].messages, "prompts": hasher.hexdigest(), **worked_out}

    @contextmanager
    def _journal(self, count: int) -> Iterator[Journal]:
        if self.name is None:
            with passing_journal(count) as journal:
                yield journal
            return
        own = {*GenerateOptions.model_fields, "window", "stride"} - {"backend"}
        given = self.options.model_dump(mode="json", include=own)
        identity = {"digest": digest(self._record | {"options": given, "kind": self.grader.kind, "count": count})}
        with lasting_journal(output_root() / "benchmarks" / identity["digest"], identity, count) as journal:
            if journal.done:
                say(f"Resuming, with {journal.done:,} of {count:,} done.")
            yield journal

    def _dry_run(self, model: OpenModel, chats: list[Conversation], new_tokens: int) -> Report:
        rows = []
        for chat in chats:
            with located(chat.where):
                prompt = rendered_prompt(model.renderer, chat, self.options, None)
            ids = prompt.source or prompt.tokens
            rows.append(chat.row | {"asked": model.renderer.tokenizer.decode(ids), "prompt_tokens": len(ids)})
        counts = {"prompt_tokens": sum(row["prompt_tokens"] for row in rows), "most_new_tokens": new_tokens}
        note = f"A dry run. The first of {counted(len(rows), 'prompt')}:\n{rows[0]['asked']}"
        return Report(self.grader.name, counts, {}, rows, notes=[note])

    def _recorded(self, report: Report) -> Report:
        described = {"options": self.grader.described(self.options), "tutelage": version("tutelage")}
        return replace(report, record=self._record | report.record | described)
