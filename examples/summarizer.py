"""RLHF of a summarizer on DialogSum: make pairs, train a reward model on them, and tune FLAN-T5 by DPO and by PPO."""

from reporting import arguments, show_accuracy, show_change, show_run, texts

from tutelage import Data, Model

PROMPT = "Summarize the following conversation.\n\n{dialogue}\n\nSummary: "

options = arguments(
    __doc__,
    data="the folder of DialogSum's train.jsonl and dev.jsonl",
    model="google/flan-t5-small",
    judge="distilbert/distilbert-base-uncased",
    stages="reward,dpo,ppo",
    dialogues=200,
    prompts=320,
    held_out=100,
    max_tokens=64,
)
base, sampling = Model(options.model), {"temperature": 1.0, "seed": options.seed, "max_tokens": options.max_tokens}
once = {"epochs": 1, "seed": options.seed}


def dialogues(file):
    rows = (row for row in Data(options.data / file) if len(row["dialogue"]) < 1300)
    return [{"prompt": PROMPT.format(**row), "response": row["summary"]} for row in rows]


def pairs(rows):
    """Each reference summary against a sampled one, and against another dialogue's."""
    sampled = texts(base, [row["prompt"] for row in rows], **sampling)
    others = [row["response"] for row in [*rows[1:], rows[0]]]
    return {
        kind: [
            {"prompt": row["prompt"], "chosen": row["response"], "rejected": text}
            for row, text in zip(rows, rejected, strict=True)
            if text.strip() and text != row["response"]
        ]
        for kind, rejected in (("a sampled summary", sampled), ("another dialogue's", others))
    }


def show_accuracies(name, score):
    for kind, held_out in unseen.items():
        show_accuracy(f"{name}, against {kind}", score, held_out)


train, test = dialogues("train.jsonl"), dialogues("dev.jsonl")[: options.held_out]
preferences, unseen = [pair for own in pairs(train[: options.dialogues]).values() for pair in own], pairs(test)

if "dpo" in options.stages:
    preferring = base.finetune(preferences, "dpo", **once)

    def gains(prompts, answers):
        return [
            new - old
            for new, old in zip(*(each.logprobs(prompts, answers) for each in (preferring, base)), strict=True)
        ]

    show_accuracies("DPO", gains)

if "reward" in options.stages or "ppo" in options.stages:
    judge = Model(options.judge).finetune(preferences, "reward", **once)
    if "reward" in options.stages:
        show_accuracies("Reward model", judge.score)

if "ppo" in options.stages:
    fresh = train[options.dialogues :][: options.prompts]
    tuned = base.finetune(fresh, "ppo", reward=judge, max_tokens=options.max_tokens, **once)
    prompts = [row["prompt"] for row in test]
    show_change("Reward", *(judge.score(prompts, texts(model, prompts, **sampling)) for model in (base, tuned)))
    reports = [model.benchmark("rouge", test, max_tokens=options.max_tokens) for model in (base, tuned)]
    show_change("ROUGE-L", *([row["score"] for row in report.rows] for report in reports))
    show_run(tuned, prompts, [row["predict"] for row in reports[1].rows])
