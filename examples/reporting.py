"""What the examples share: their arguments, and held-out results with 95% intervals."""

import argparse
import json
from collections import defaultdict
from math import sqrt
from pathlib import Path
from statistics import fmean, stdev


def arguments(description, *, data=None, **defaults):
    parser = argparse.ArgumentParser(description=description)
    if data:
        parser.add_argument("data", type=Path, help=data)
    for name, default in (defaults | {"seed": 0}).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default, help="(%(default)s)")
    return parser.parse_args()


def interval(values, clusters=None):
    """Values of one cluster, such as the pairs of one prompt, are not taken for independent."""
    mean, residuals = fmean(values), defaultdict(float)
    for cluster, value in zip(clusters or range(len(values)), values, strict=True):
        residuals[cluster] += value - mean
    radius = 1.96 * stdev(residuals.values()) * sqrt(len(residuals)) / len(values)
    return f"{mean:.3f} ± {radius:.3f}" if radius else f"{mean:.3f}, the same for all {len(values)}"


def show_change(name, before, after):
    gains = [new - old for old, new in zip(before, after, strict=True)]
    print(f"{name}: {fmean(before):.3f} before, {fmean(after):.3f} after, a gain of {interval(gains)}")


def show_accuracy(name, score, pairs):
    """`score` takes prompts and answers."""
    prompts = [pair["prompt"] for pair in pairs]
    scores = score(prompts * 2, [pair[side] for side in ("chosen", "rejected") for pair in pairs])
    right = [
        (better > worse) + (better == worse) / 2 for better, worse in zip(scores, scores[len(pairs) :], strict=False)
    ]
    print(f"{name}: accuracy {interval(right, prompts)}")


def show_run(model, prompts, answers):
    best = json.loads(Path(model.model_path, "tutelage.json").read_text())["validation"]["best"]
    if best:
        print(f"Held-out KL for each answer: {best['eval_kl']:.2f} nats, by the log-ratio {best['eval_log_ratio']:.2f}")
    for prompt, answer in list(zip(prompts, answers, strict=True))[:8]:
        print(f"  {prompt[-60:]!r} -> {answer!r}")


def texts(model, prompts, **options):
    return [answer.text for (answer,) in model.generate(prompts, truncate=True, **options)]
