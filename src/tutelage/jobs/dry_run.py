"""What `finetune(dry_run=True)` gives."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

from tqdm import tqdm

from tutelage.network.forest import Branch

_SHOWN = 2000  # characters


@dataclass(frozen=True, repr=False)
class Forecast:
    example: str  # the first row as the model reads it, with what carries a loss in ⟦ ⟧
    counts: dict[str, int]
    settings: dict[str, Any]
    seconds: float
    peak_bytes: int  # on each rank

    def __str__(self) -> str:
        counts = ", ".join(f"{name.replace('_', ' ')} {value:,}" for name, value in self.counts.items())
        settings = ", ".join(f"{name} {value}" for name, value in self.settings.items())
        need = f"About {tqdm.format_interval(self.seconds)}, and {self.peak_bytes / 1e9:.1f} GB at most."
        return "\n".join(["The first row, with what carries a loss in ⟦ ⟧:", self.example, "", counts, settings, need])

    __repr__ = __str__


def marked(branch: Branch, tokenizer: Any, has_targets: bool) -> str:
    scored, parts = set(branch.scored.tolist() if has_targets else ()), []
    if branch.source is not None:
        parts.append(tokenizer.decode(branch.source.tolist()) + "\n→ ")
    for is_scored, run in groupby(enumerate(branch.tokens.tolist()), lambda pair: pair[0] in scored):
        text = tokenizer.decode([token for _, token in run])
        parts.append(f"⟦{text}⟧" if is_scored else text)
    text = "".join(parts)
    return text if len(text) <= _SHOWN else f"{text[: _SHOWN // 2]} … {text[-_SHOWN // 2 :]}"
