"""Writes docs/options.md from the options' definitions."""

from pathlib import Path

from tutelage import options

PAGE = Path(__file__).parent.parent / "docs" / "options.md"
_INTRODUCTION = """# Options

On the command line an option has dashes (`--max-steps 100`), and one that is true by default has a `--no-` form. An
option that cannot be honoured is an error.
"""


def page():
    sections = [_INTRODUCTION]
    for title, definition, inherited in [
        ("Data", options.DataOptions, {}),
        ("Model", options.ModelOptions, {}),
        ("finetune", options.FinetuneOptions, {}),
        ("lr_scheduler_kwargs", options.ScheduleOptions, {}),
        ("score", options.ScoreOptions, {}),
        ("generate", options.GenerateOptions, {}),
        ("inference", options.InferenceOptions, options.GenerateOptions.model_fields),
        ("grade", options.GradeOptions, {}),
        ("benchmark", options.BenchmarkOptions, options.GenerateOptions.model_fields),
        ("export", options.ExportOptions, {}),
        ("push_to_hub", options.PushOptions, {}),
        ("A recipe's data step", options.RowsOptions, {}),
        ("serve", options.ServeOptions, {}),
    ]:
        lines = [f"## {title}\n", *["It also takes every option of `generate`.\n"] * bool(inherited)]
        lines += ["| option | default | meaning |", "|---|---|---|"]
        for name, field in definition.model_fields.items():
            if name not in inherited or inherited[name].default != field.default:
                lines.append(f"| `{name}` | `{field.default!r}` | {field.description} |")
        sections.append("\n".join(lines) + "\n")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
