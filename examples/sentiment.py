"""PPO teaches a model to continue the openings of film reviews kindly, against a sentiment classifier."""

from reporting import arguments, show_change, show_run, texts

from tutelage import Data, Model

options = arguments(
    __doc__,
    data="the folder of SST-2's train.jsonl and dev.jsonl",
    model="distilbert/distilgpt2",
    judge="distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    prompts=1440,
    held_out=872,
)


def openings(file, count):
    return [" ".join(row["text"].split()[:4]) for row in Data(options.data / file)[:count]]


base, judge, unseen = Model(options.model), Model(options.judge), openings("dev.jsonl", options.held_out)
rows = [{"prompt": opening} for opening in openings("train.jsonl", options.prompts)]
tuned = base.finetune(
    rows, "ppo", reward=judge, reward_label="POSITIVE", max_tokens=(8, 16), epochs=1, seed=options.seed
)


def are_positive(answers):
    logits = (judge.score(unseen, answers, reward_label=label) for label in ("POSITIVE", "NEGATIVE"))
    return [positive > negative for positive, negative in zip(*logits, strict=True)]


answers = [texts(model, unseen, temperature=1.0, max_tokens=16, seed=options.seed) for model in (base, tuned)]
show_change("Share positive", *map(are_positive, answers))
show_run(tuned, unseen, answers[1])
