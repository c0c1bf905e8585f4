"""The generation jobs' results as Markdown."""

from benchmarks.generation.results import MAX_PERPLEXITY_RISE, GenerationRun, Result
from benchmarks.sides import Side
from benchmarks.tables import label, measures, table, versions
from benchmarks.workers.protocol import OPENING


def markdown(result: Result) -> str:
    def cells(side: Side[GenerationRun]) -> list[str]:
        return [*measures(side, result.ours), f"{sum(side.runs[0].lengths):,}"]

    peers = [*result.peers, *result.quantized]
    rows = [["Tutelage", *cells(result.ours), "", ""]]
    for side in peers:
        agreement = result.agreement(side)
        openings = f"{agreement.openings:.0%}" + " DIFFER" * (not result.agrees(side))
        rows.append([label(side), *cells(side), f"{agreement.answers:.0%}", openings])
    notes = [f"{result.model}. The peers run on {versions(*peers)}.", *result.absent]
    if result.perplexity_rise is not None:
        notes.append(
            f"Tutelage's perplexity is {result.perplexity_rise:+.2%} from fp32's, and may be "
            f"{MAX_PERPLEXITY_RISE:+.0%}. The job's ratio is against the unquantized peers."
        )
    header = ["side", "s by round", "ratio", "whole process, s", "peak memory, GB", "new tokens"]
    header += ["equal greedy answers", f"equal of their first {OPENING} tokens"]
    return "\n\n".join([f"### {result.job}", " ".join(notes), table(header, rows)])
