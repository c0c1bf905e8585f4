"""A reward model learns people's preferences between long answers, and is tested on other questions."""

from reporting import arguments, show_accuracy

from tutelage import Data, Model

options = arguments(
    __doc__, data="a file of prompt, chosen and rejected", judge="sentence-transformers/all-MiniLM-L6-v2", pairs=2000
)
train, test = Data(options.data).split(0.25)
judge = Model(options.judge).finetune(train[: options.pairs], "reward", epochs=1, seed=options.seed)
show_accuracy("Reward model", judge.score, list(test))
