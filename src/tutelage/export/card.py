"""The model card: a README with the hub's front matter."""

import json
import re
from collections.abc import Iterator
from typing import Any

from huggingface_hub import ModelCardData

from tutelage.export.privacy import last_name, without_paths
from tutelage.store.lineage import lineage, scores, trained_prompt
from tutelage.store.locate import ModelFiles

_LOADING = """import torch
from transformers import {kind}, AutoTokenizer

source = "."  # this folder, or its name on the hub
tokenizer = AutoTokenizer.from_pretrained(source)
model = {kind}.from_pretrained(source, dtype=torch.float32)
"""
_CHAT = 'messages = [{"role": "user", "content": "Hello"}%s]\ninputs = tokenizer.apply_chat_template(messages, %s)\n'
_ASKING = _CHAT % ("", 'add_generation_prompt=True, return_tensors="pt"')
_WRITING = "output = model.generate(**inputs, do_sample=False, max_new_tokens=64)[0]\n"
_CONTINUING = _WRITING + 'print(tokenizer.decode(output[inputs["input_ids"].shape[1] :], skip_special_tokens=True))'
_SCORING = "print(model(**inputs).logits)"
_USES = {  # the hub's task, transformers' class, and an example
    "chat": ("text-generation", "AutoModelForCausalLM", _ASKING + _CONTINUING),
    "text": (
        "text-generation",
        "AutoModelForCausalLM",
        'inputs = tokenizer("Hello", return_tensors="pt")\n' + _CONTINUING,
    ),
    "seq2seq": (
        "text-generation",
        "AutoModelForSeq2SeqLM",
        _ASKING + _WRITING + "print(tokenizer.decode(output, skip_special_tokens=True))",
    ),
    "chat judge": (
        "text-classification",
        "AutoModelForSequenceClassification",
        _CHAT % (', {"role": "assistant", "content": "Hi"}', 'return_tensors="pt"') + _SCORING,
    ),
    "pair judge": (
        "text-classification",
        "AutoModelForSequenceClassification",
        'inputs = tokenizer("Hello", "Hi", return_tensors="pt")\n' + _SCORING,
    ),
}
_GGUF_COMMANDS = "llama-server -m model.gguf\nollama create my-model -f Modelfile"


def public_lineage(files: ModelFiles) -> list[dict[str, Any]]:
    """The data's mapping is text that the model has learnt, so it stays as it is."""
    runs = []
    for run in lineage(files):
        parent = run["parent"]
        if not parent["revision"]:  # a folder, by whatever path
            parent = parent | {field: last_name(parent[field]) for field in ("name", "location")}
        data = run["data"] | {"name": " + ".join(map(last_name, run["data"]["name"].split(" + ")))}
        runs.append(without_paths(run | {"parent": parent}) | {"data": data})
    return runs


def trained_system(files: ModelFiles) -> str | None:
    """The latest run's `system=`, if that was one text for all rows."""
    runs = [run for run in lineage(files) if run["stage"] != "pretrain"]
    system = (runs[-1]["data"] or {}).get("fields", {}).get("system", "") if runs else ""
    # A run records only the mapping, so a column's name is told from a sentence by its shape.
    has_column = re.fullmatch(r"(?i)(system )?[\w-]*", system) or re.search(r"\{\w[\w .-]*\}", system)
    return None if has_column else system


def card(name: str, files: ModelFiles, use: str, template: str | None) -> str:
    """`use` is "gguf" or a key of `_USES`."""
    runs = public_lineage(files)
    origins = [*(run["parent"] for run in runs[:1]), vars(files.base)]
    base = next((each["location"] for each in origins if each["revision"]), None)
    task, kind, example = _USES["chat" if use == "gguf" else use]
    header = ModelCardData(
        base_model=base,
        library_name="gguf" if use == "gguf" else "transformers",
        pipeline_tag=task,
        tags=["tutelage", *dict.fromkeys(run["stage"] for run in runs)],
    )
    parts = [f"---\n{header.to_yaml()}\n---", f"# {_code(name if files.revision else last_name(name))}"]
    origin = f" Its base model is {_code(base)}, whose licence applies." if base else ""
    parts += [f"{'Trained' if runs else 'Exported'} with Tutelage.{origin}", "## Use"]
    parts.append(
        _block(_GGUF_COMMANDS, "sh") if use == "gguf" else _block(_LOADING.format(kind=kind) + example, "python")
    )
    if template:
        parts.append(f"Its chat template ({_code(template)}) is saved with it.")
    if prompt := trained_prompt(files):
        parts += ["It was trained on messages of this form. Fill in the names in braces:", _block(prompt, "text")]
    if system := trained_system(files):
        parts += ["It was trained with this system message:", _block(system, "text")]
    if runs:
        parts += ["## Training", *(part for number, run in enumerate(runs, 1) for part in _run(number, run))]
    if reports := scores(files):
        heading = "| task | rows | metric | score | 95% interval |\n|---|---|---|---|---|"
        parts += ["## Scores", "\n".join([heading, *(row for report in reports for row in _score_rows(report))])]
    return "\n\n".join(parts) + "\n"


def _run(number: int, run: dict[str, Any]) -> Iterator[str]:
    yield f"### {number}. {_code(run['name'])}"
    facts = {"stage": run["stage"], "from": run["parent"]["name"], "step kept": run["step"]}
    facts |= {name: run[name] for name in ("data", "rewards", "options", "settings", "validation")}
    yield "\n".join(f"- {name}: {_listed(value)}" for name, value in facts.items() if value)


def _listed(value: Any) -> str:
    if not isinstance(value, dict):
        return _code(value)
    given = {key: each for key, each in value.items() if each not in (None, {})}
    return ", ".join(_code(f"{key}={json.dumps(each, ensure_ascii=False)}") for key, each in given.items())


def _score_rows(report: dict[str, Any]) -> Iterator[str]:
    for metric, score in report["metrics"].items():
        bounds = report["intervals"].get(metric) or [None]
        interval = "" if None in bounds else "{:.3f} to {:.3f}".format(*bounds)
        task, label = (
            _code(last_name(text) if ".py:" in text else text).replace("|", r"\|") for text in (report["task"], metric)
        )
        yield f"| {task} | {report['count']:,} | {label} | {score:.3f} | {interval} |"


def _code(value: Any) -> str:
    text = " ".join(str(value).splitlines())
    fence, space = _fence(text, 1), " " * ("`" in text)
    return f"{fence}{space}{text}{space}{fence}"


def _block(text: str, language: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
