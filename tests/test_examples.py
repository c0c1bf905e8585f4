import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"
FEW = "--prompts 4 --held-out 3"


@pytest.mark.parametrize(
    ("name", "arguments", "results"),
    [
        ("summarizer", f"{{data}}/dialogsum --model {{t5}} --judge {{bert}} --dialogues 2 --max-tokens 4 {FEW}", 6),
        ("sentiment", f"{{data}}/sentiment --model {{gpt2}} {FEW}", 1),
        ("sums", f"--model {{gpt2}} --max-tokens 4 {FEW}", 2),
        ("preferences", "{few} --judge {llama} --pairs 4", 1),
        ("quantized", "{data}/pretrain/wikitext-2 --model {gpt2} --steps 2 --lines 2", 2),
    ],
)
def test_an_example_runs_and_reports(test_data, tiny_folder, monkeypatch, capsys, name, arguments, results):
    Path("few.jsonl").write_text("".join(f'{{"prompt": "{n}", "chosen": "a", "rejected": "b"}}\n' for n in range(12)))
    folders = {each: tiny_folder(each) for each in ("t5", "gpt2", "llama")}
    judge = "sentence-transformers/all-MiniLM-L6-v2"  # a tiny one has too few positions for a summary
    arguments = arguments.format(data=test_data, few="few.jsonl", bert=judge, **folders)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
    runpy.run_path(EXAMPLES / f"{name}.py")
    lines = capsys.readouterr().out.splitlines()
    assert sum(": accuracy " in line or " a gain of " in line or ": perplexity " in line for line in lines) == results
