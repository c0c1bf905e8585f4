"""The main job in small: grade a model, fine-tune it, and grade it again."""

from tutelage.demo.tickets import tickets
from tutelage.model import Model
from tutelage.progress import say

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TRAINING_ROWS, _HELD_OUT_ROWS, _SHOWN = 400, 60, 3


def run_demo(training_rows: int = _TRAINING_ROWS, held_out_rows: int = _HELD_OUT_ROWS) -> None:
    train, held_out = tickets(training_rows, held_out_rows)
    base = Model(BASE_MODEL)
    say(f"Grading {BASE_MODEL} on {len(held_out)} support messages that training will not show.")
    before = base.benchmark("exact_match", held_out, max_tokens=64)
    base.unload()
    tuned = base.finetune(train, "sft", "lora", epochs=1)
    after = tuned.benchmark("exact_match", held_out, max_tokens=64)

    for old, new in zip(before.rows[:_SHOWN], after.rows, strict=False):
        shown = {"Message": old["prompt"], "Wanted": old["response"], "Before": old["predict"], "After": new["predict"]}
        print(*(f"{label + ':':9}{' '.join(text.split())[:110]}" for label, text in shown.items()), "", sep="\n")
    print(f"Exact match on {len(held_out)} held-out messages:")
    for label, report in (("before", before), ("after", after)):
        low, high = report.intervals["accuracy"]
        print(f"  {label:7}{report.metrics['accuracy']:4.0%}  (95% interval {low:.0%} to {high:.0%})")
    print(f"\nTry it: tutelage generate {tuned.model_name} 'Where is order 4417?' --system '{train[0]['system']}'")
