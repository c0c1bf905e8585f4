"""The results as Markdown."""

from statistics import median
from typing import Any

from benchmarks.results import Result, Side


def markdown(machine: dict[str, Any], results: list[Result]) -> str:
    header = ["job", "Tutelage, s/step", "best peer, s/step", "ratio", "target", "limit, s/step", "losses"]
    summary = [
        [
            result.job,
            f"{result.ours.seconds:.3g}",
            f"{result.best_peer.seconds:.3g}",
            f"{result.ratio:.2f}x",
            f"{result.target:g}x",
            f"{result.limit_seconds:.3g}",
            "agree" if result.losses_agree else "DIFFER",
        ]
        for result in results
    ]
    hardware = (
        f"{machine['description']}. Both sides compute in {machine['precision']}. Matrix products peak at "
        f"{machine['peak_flops'] / 1e9:,.0f} GFLOP/s; the limit is the time of a step's needed products at that rate."
    )
    return "\n\n".join([hardware, _table(header, summary), *map(_details, results)])


def _details(result: Result) -> str:
    named = [("Tutelage", result.ours), *((_settings(side), side) for side in result.all_peers)]
    sides = [[name, *_measures(side, result.ours)] for name, side in named]
    ours, theirs = result.ours.runs[0], result.best_peer.runs[0]
    losses = [
        ["Tutelage", *(f"{loss:.4f}" for loss in ours.losses)],
        ["best peer", *(f"{loss:.4f}" for loss in theirs.losses)],
        ["largest gap, any run", *(f"{gap:.3%}" for gap in result.loss_gaps)],
        ["allowed", *(f"{allowed:.3%}" for allowed in result.tolerances)],
    ]
    versions = ", ".join(f"{name} {version}" for name, version in theirs.versions.items())
    return "\n\n".join(
        [
            f"### {result.job}",
            f"{result.model}, {len(ours.step_seconds)} timed steps after one warm-up. The peer runs on {versions}.",
            _table(["side", "s/step by round", "ratio", "whole process, s", "peak memory, GB"], sides),
            _table(["loss at step", *(str(step + 1) for step in range(len(ours.losses)))], losses),
        ]
    )


def _settings(side: Side) -> str:
    changed = ", ".join(f"{name}={value}" for name, value in side.settings.items() if name != "trainer")
    return f"{side.settings['trainer']}: {changed or 'defaults'}"


def _measures(side: Side, ours: Side) -> list[str]:
    memory = f"{max(run.peak_bytes for run in side.runs) / 1e9:.2f}"
    if gpu_bytes := max(run.peak_gpu_bytes for run in side.runs):
        memory += f" (GPU {gpu_bytes / 1e9:.2f})"
    rounds = ", ".join(f"{seconds:.3g}" for seconds in side.seconds_by_round)
    process_seconds = median(run.process_seconds for run in side.runs)
    return [rounds, f"{side.seconds / ours.seconds:.2f}x", f"{process_seconds:.1f}", memory]


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])
