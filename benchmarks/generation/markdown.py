"""The generation jobs' results as Markdown."""

from benchmarks.generation.results import MAX_PERPLEXITY_RISE, GenerationRun, Result
from benchmarks.sides import Side
from benchmarks.tables import label, measures, standing, table, versions
from benchmarks.workers.protocol import OPENING


def markdown(results: list[Result]) -> str:
    header = ["job", "Tutelage, s", "best peer, s", "ratio", "target", "best peer", "GB, ours and its", "results"]
    summary = [
        [
            *standing(result),
            result.best_peer.settings["peer"] + " (a peer is absent)" * bool(result.absent),
            f"{result.ours.peak_bytes / 1e9:.2f}, {result.best_peer.peak_bytes / 1e9:.2f}",
            "agree" if result.sound else "DIFFER",
        ]
        for result in results
    ]
    return "\n\n".join([table(header, summary), *map(_details, results)])


def _details(result: Result) -> str:
    def cells(side: Side[GenerationRun]) -> list[str]:
        return [*measures(side, result.ours), f"{sum(side.runs[0].lengths):,}"]

    peers = [*result.peers, *result.quantized]
    rows = [["Tutelage", *cells(result.ours), "", ""]]
    for side in peers:
        agreement = result.agreement(side)
        openings = f"{agreement.openings:.0%}" + " DIFFER" * (not result.agrees(side))
        rows.append([label(side, "peer"), *cells(side), f"{agreement.answers:.0%}", openings])
    notes = [f"{result.model}. The peers run on {versions(*peers)}.", *result.absent]
    if result.perplexity_rise is not None:
        notes.append(
            f"Tutelage's perplexity is {result.perplexity_rise:+.2%} from fp32's, and may be "
            f"{MAX_PERPLEXITY_RISE:+.0%}. The job's ratio is against the unquantized peers."
        )
    header = ["side", "s by round", "ratio", "whole process, s", "peak memory, GB", "new tokens"]
    header += ["equal greedy answers", f"equal of their first {OPENING} tokens"]
    return "\n\n".join([f"### {result.job}", " ".join(notes), table(header, rows)])
