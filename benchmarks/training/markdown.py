"""The training jobs' results as Markdown."""

from typing import Any

from benchmarks.tables import label, measures, standing, table, versions
from benchmarks.training.results import Result


def markdown(machine: dict[str, Any], results: list[Result]) -> str:
    header = ["job", "Tutelage, s/step", "best peer, s/step", "ratio", "target", "limit, s/step", "results"]
    summary = [
        [
            *standing(result),
            f"{result.limit_seconds:.3g}" if result.limit_seconds else "",
            "agree" if result.sound else "DIFFER",
        ]
        for result in results
    ]
    hardware = (
        f"Both sides compute in {machine['precision']}. Matrix products peak at "
        f"{machine['peak_flops'] / 1e9:,.0f} GFLOP/s; the limit is the time of a step's needed products at that rate."
    )
    return "\n\n".join([hardware, table(header, summary), *map(_details, results)])


def _details(result: Result) -> str:
    named = [("Tutelage", result.ours), *((label(side, "trainer"), side) for side in result.peers)]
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
