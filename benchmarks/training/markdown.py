"""The training jobs' results as Markdown."""

from benchmarks.tables import label, measures, table, versions
from benchmarks.training.results import Result


def markdown(result: Result) -> str:
    named = [("Tutelage", result.ours), *((label(side), side) for side in result.peers)]
    sides = [[name, *measures(side, result.ours)] for name, side in named]
    ours, theirs = result.ours.runs[0], result.best_peer.runs[0]
    losses = [
        ["Tutelage", *(f"{loss:.4f}" for loss in ours.losses)],
        ["best peer", *(f"{loss:.4f}" for loss in theirs.losses)],
        ["largest gap, any run", *(f"{gap:.3%}" for gap in result.loss_gaps)],
        ["allowed", *(f"{allowed:.3%}" for allowed in result.tolerances)],
    ]
    peer = versions(result.best_peer)
    return "\n\n".join(
        [
            f"### {result.job}",
            f"{result.model}, {len(ours.step_seconds)} timed steps after one warm-up. The peer runs on {peer}.",
            table(["side", "s/step by round", "ratio", "whole process, s", "peak memory, GB"], sides),
            table([f"{result.compared} at step", *(str(step + 1) for step in range(len(ours.losses)))], losses),
        ]
    )
