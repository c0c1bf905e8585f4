"""`benchmark`: asking a model, in a way that a kill does not lose, and recording what was asked."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from itertools import repeat
from typing import Any

import xxhash

from tutelage.data import Conversation, as_data
from tutelage.data.journal import Journal, lasting_journal, passing_journal
from tutelage.data.values import to_canonical_json
from tutelage.errors import RunError
from tutelage.files import output_root
from tutelage.jobs.answerer import Answerer, Job
from tutelage.jobs.costs import asked, cost_of
from tutelage.jobs.grading import GRADED_AGAINST, REPLY, Grader, check_data_is_given, choices_of
from tutelage.jobs.inference import ADDED_FIELDS, fields_of
from tutelage.jobs.questions import Questions, spaced
from tutelage.jobs.sampler import DEFAULT_CAP
from tutelage.jobs.saving import updated
from tutelage.jobs.scoring import Scorer, cannot_score, check_finite
from tutelage.jobs.splits import chosen_rows
from tutelage.options import BenchmarkOptions, GenerateOptions
from tutelage.options.backends import OUTSIDE_IDENTITY
from tutelage.progress import counted, say
from tutelage.remote.counting import roughly
from tutelage.remote.ledger import delivering
from tutelage.store import scores
from tutelage.store.manifest import digest
from tutelage.tasks import Report
from tutelage.tasks.choice import letters, likeliest, menu
from tutelage.tasks.keeping import keep, kept
from tutelage.tasks.morality.asking import asks_of
from tutelage.tasks.morality.bank import read_bank
from tutelage.tasks.morality.profile import profile

_TRUNCATED = "truncated"
_REPLY_TOKENS = 4  # that an API model is expected to pick an option in


@dataclass
class Benchmark:
    """Without a `name` the model is in training, so its files do not stand for its weights and nothing is kept."""

    open_model: Callable[[], Any]
    name: str | None
    grader: Grader
    options: BenchmarkOptions
    is_api: bool = False
    reuses: bool = False  # whether the same call would give the same report, so that a kept one will do

    _earlier: Report | None = None
    _data_name: str | None = None

    @delivering()
    def report(self, source: Any) -> Report:
        grader, self._record = self.grader, dict[str, Any]()
        check_data_is_given(grader, source)
        if grader.kind == "morality":
            return self._recorded(self._morality())
        if source is None:
            source = grader.task and grader.task.hub_data
            say(f"Grading on {source}, from the hub.")
        source = as_data(source)
        self._data_name = source.data_name
        run = {"perplexity": self._perplexity, "choice": self._choice}.get(grader.kind, self._sampled)
        return self._recorded(run(source))

    def _sampled(self, source: Any) -> Report:
        grader = self.grader
        is_styled = grader.kind == "math" and self.name is not None  # a model in training is asked as it is taught
        questions = Questions.of(source, self.options, is_styled)
        given = list(map(grader.references, questions.data.prompts()))
        model = self._open(questions.data.fingerprint())
        chats = list(questions.asked(self._is_running_text(model)))
        references = [
            [model.reference(text, chat.tool_calls) for text in own or [""]] if grader.task else []
            for chat, own in zip(chats, given, strict=True)
        ]
        stop = questions.stop or ("\n\n",) * bool(questions.examples and self._is_running_text(model))
        stop = () if self.options.json_schema else stop
        options = self.options.model_copy(update={"stop": tuple(dict.fromkeys([*self.options.stop, *stop]))})
        cap = DEFAULT_CAP
        if grader.task:
            longest = max((text for own in (*references, *given) for text in own), key=len)
            # An API model's count depends on whether tiktoken's tables are at hand, and a job's identity must not.
            cap = max(grader.task.max_tokens, 2 * (roughly if self.is_api else model.count_tokens)(longest))
        max_tokens = options.max_tokens or model.default_cap(cap)
        self._note_prompts(chats, max_tokens=max_tokens, stop=list(options.stop))
        if options.dry_run:
            return self._dry_run(model, chats, max_tokens)
        if earlier := self._finished():
            return earlier
        with self._journal(len(chats)) as journal:
            sampler, cut = model.sampler(options, Job(cap, parse_calls=False, owner="benchmark", keeps=True)), 0
            for index, _, answers in sampler.finished(lambda: chats, len(chats), journal):
                fields = fields_of(answers, options.n) | {_TRUNCATED: index in sampler.truncated_rows}
                journal.add(index, fields, failed=any(each.error for each in answers))
            sampler.say_failures()
            rows, journal.stays = [], bool(journal.failed)
            for chat, own, fields in zip(chats, references, journal, strict=True):
                cut += fields.pop(_TRUNCATED)
                rows.append(
                    updated(
                        _with_own_score_kept(chat.row), fields | ({GRADED_AGAINST: own} if own else {}), ADDED_FIELDS
                    )
                )
            return replace(grader.report(chats, rows, references), truncated=cut, cost=sampler.cost)

    def _choice(self, source: Any) -> Report:
        questions = Questions.of(source, self.options)

        def read(chat: Conversation) -> tuple[list[str], int]:
            return choices_of(chat, questions.data, self.options)

        found = list(map(read, questions.data.prompts()))
        model = self._open(questions.data.fingerprint())
        as_text = self._is_running_text(model)
        if self.is_api:
            solution, ending = (lambda chat: letters(read(chat)[0])[read(chat)[1]]), (lambda chat: menu(read(chat)[0]))
            chats = list(questions.asked(as_text, solution, ending))
        else:
            chats = list(questions.asked(as_text, lambda chat: read(chat)[0][read(chat)[1]]))
        self._note_prompts(chats)
        if self.options.dry_run:
            return self._dry_run(model, chats, self._reply_tokens(model))
        if earlier := self._finished():
            return earlier
        shared, options = {"choices": self.options.choices} if self.options.choices else {}, [own for own, _ in found]
        if self.is_api:
            from tutelage.jobs.picking import choices

            added, extras = choices(model, chats, options, self.options)
        else:
            logprobs, cut = self._logprobs(model, chats, options)
            added = [
                {"predict": texts[likeliest(own)], "logprob": own} for texts, own in zip(options, logprobs, strict=True)
            ]
            extras = {"truncated": cut}
        replaced = (*ADDED_FIELDS, REPLY, "logprob")
        pairs = zip(chats, added, strict=True)
        rows = [updated(_with_own_score_kept(chat.row), shared | own, replaced) for chat, own in pairs]
        return replace(self.grader.choice_report(rows, found), **extras)

    def _morality(self) -> Report:
        questions = read_bank(self.options.bank)
        asks = [(question, ask) for question in questions for ask in asks_of(question)]
        model = self._open(digest({"bank": [[each.context, each.options, each.signs] for each in questions]}))
        cue = "\nAnswer:" * (self._is_running_text(model) and model.continues_prompts)
        chats = [
            Conversation([{"role": "user", "content": ask.prompt + cue}], None, None, {}, each.where)
            for each, ask in asks
        ]
        self._note_prompts(chats)
        if self.options.dry_run:
            return self._dry_run(model, chats, self._reply_tokens(model))
        if earlier := self._finished():
            return earlier
        replies = [ask.replies for _, ask in asks]
        if self.is_api:
            from tutelage.jobs.picking import weighed

            logprobs, extras = weighed(model, chats, replies, self.options)
        else:
            logprobs, cut = self._logprobs(model, chats, replies)
            extras = {"truncated": cut}
        each = iter(logprobs)
        found = [(one, [next(each) for _ in asks_of(one)]) for one in questions]
        if not (found := [(one, own) for one, own in found if all(own)]):  # a prompt that failed has none
            raise RunError("No question was answered in full. The same call tries again.")
        report = profile(*map(list, zip(*found, strict=True)))
        return replace(report, notes=[*report.notes, *extras.pop("notes", ())], **extras)

    def _perplexity(self, source: Any) -> Report:
        if self.is_api:
            raise cannot_score("perplexity")
        from tutelage.jobs.perplexity import perplexity

        data, options = as_data(source), self.options
        data = chosen_rows(data, options) if options.start or options.end else data.part("test")  # no lines are counted
        corpus = data.corpus(options.document_separator)
        model = self._open(corpus.fingerprint())
        return self._finished() or perplexity(model, corpus, options, self._journal)

    def _logprobs(
        self, model: Any, chats: list[Conversation], options: Sequence[Sequence[str]]
    ) -> tuple[list[list[float]], int]:
        """Of each prompt's options, and how many prompts were cut to fit."""
        joins = self._is_running_text(model) and model.continues_prompts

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

    def _reply_tokens(self, model: Answerer) -> int:
        return model.default_cap(_REPLY_TOKENS) if self.is_api else 0

    def _is_running_text(self, model: Answerer) -> bool:
        return self.options.raw or model.is_plain

    def _open(self, data: str) -> Any:
        model = self.open_model()
        if self.name is not None:
            self._record = {"model": {"name": self.name, **model.identity()}, "data": data}
            self._record |= {} if self.is_api else {"stop_ids": model.stop_ids}
        return model

    def _note_prompts(self, chats: list[Conversation], **worked_out: Any) -> None:
        hasher = xxhash.xxh3_128()
        for chat in chats:
            hasher.update(to_canonical_json([chat.messages, chat.tools, chat.continued]).encode())
        self._record |= {"prompt": chats[0].messages, "prompts": hasher.hexdigest(), **worked_out}

    @contextmanager
    def _journal(self, count: int) -> Iterator[Journal]:
        if self.name is None or self.is_api:  # which keeps what it buys
            with passing_journal(count) as journal:
                yield journal
            return
        own = {*GenerateOptions.model_fields, "window", "stride"} - {"extra_body", *OUTSIDE_IDENTITY}
        given = self.options.model_dump(mode="json", include=own)
        identity = {"digest": digest(self._record | {"options": given, "kind": self.grader.kind, "count": count})}
        with lasting_journal(output_root() / "benchmarks" / identity["digest"], identity, count) as journal:
            if journal.done:
                say(f"Resuming, with {journal.done:,} of {count:,} done.")
            yield journal

    def _dry_run(self, model: Answerer, chats: list[Conversation], each_answer: int) -> Report:
        prompts = list(asked(model, chats, self.options))
        pairs = zip(chats, prompts, strict=True)
        rows = [chat.row | {"asked": text, "prompt_tokens": tokens} for chat, (text, tokens) in pairs]
        cost = cost_of(model, (tokens for _, tokens in prompts), repeat(each_answer), self.options)
        counts: dict[str, float] = {"prompt_tokens": cost.input_tokens, "most_new_tokens": cost.output_tokens}
        note = f"A dry run. The first of {counted(len(rows), 'prompt')}:\n{rows[0]['asked']}"
        is_priced = self.is_api or self.options.prices
        return Report(self.grader.name, counts, {}, rows, notes=[note], cost=cost if is_priced else None)

    def _recorded(self, report: Report) -> Report:
        if report is self._earlier:
            return report
        report = replace(
            report, record=self._record | report.record | self._described() | {"data_name": self._data_name}
        )
        if self.name is not None and not self.options.dry_run:
            keep(report, self._path)
        return report

    def _described(self) -> dict[str, Any]:
        return {"options": self.grader.described(self.options), "tutelage": version("tutelage")}

    def _finished(self) -> Report | None:
        """The same benchmark's report from before. What is asked must have been noted."""
        if self.name is None:
            return None
        model, described = self._record["model"], self._described()
        for name in (OUTSIDE_IDENTITY - {"backend"}) | {"forced_rewrite"}:
            described["options"].pop(name, None)
        graded = {"task": self.grader.name, "by": self.grader.identity()}
        key = digest(json.loads(to_canonical_json(self._record | described | graded | {"model": model | {"name": ""}})))
        self._path = scores.folder_of(self.name, None if self.is_api else model["weights"]) / f"{key}.jsonl"
        is_kept = self.reuses and not self.options.forced_rewrite and self._path.exists()
        if is_kept and not (report := kept(self._path)).failed:
            say(f"{self.name} has been graded on this already. To ask it again, set forced_rewrite.")
            self._earlier = replace(report, record=report.record | {"model": model, "data_name": self._data_name})
        return self._earlier


def _with_own_score_kept(row: dict[str, Any]) -> dict[str, Any]:
    """The report's `score` must not cost a row its own. One beside `predict` is an earlier report's."""
    return row | {"score_in_data": row["score"]} if "score" in row and "predict" not in row else row
