"""GRPO teaches a model to state the results of small sums, which the reward `math` checks."""

import random
from itertools import product

from reporting import arguments, show_change, show_run, texts

from tutelage import Model

options = arguments(__doc__, model="HuggingFaceTB/SmolLM2-135M-Instruct", prompts=160, held_out=100, max_tokens=24)
sums = random.Random(0).sample(list(product(range(1, 21), repeat=2)), 400)
rows = [
    {"prompt": f"What is {a} + {b}? Reply with 'The answer is' and the number.", "response": a + b} for a, b in sums
]
train, test = rows[: options.prompts], rows[-options.held_out :]

base = Model(options.model)
tuned = base.finetune(train, "grpo", reward="math", max_tokens=options.max_tokens, epochs=1, seed=options.seed)
prompts = [row["prompt"] for row in test]
for name, sampling in (("sampled", {"temperature": 1.0, "seed": options.seed}), ("greedy", {})):
    answers = [texts(model, prompts, max_tokens=options.max_tokens, **sampling) for model in (base, tuned)]
    right = (
        [f"answer is {row['response']}." in f"{text}." for text, row in zip(own, test, strict=True)] for own in answers
    )
    show_change(f"Share right, {name}", *right)
show_run(tuned, prompts, answers[1])
