"""One HTML page, with no script and nothing to fetch, of runs, benchmarks and comparisons."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from tutelage.errors import InputError
from tutelage.files import atomic, output_root
from tutelage.handle import Handle
from tutelage.pages.benchmarks import benchmark_section, grouped
from tutelage.pages.runs import curves, run_section
from tutelage.store.scores import paths_of
from tutelage.store.shelf import plain_name
from tutelage.tasks import Report
from tutelage.tasks.comparison import Comparison
from tutelage.tasks.keeping import kept

_MARK = b'<meta name="generator" content="Tutelage">'


def check_page(path: str | os.PathLike[str], forced_rewrite: bool) -> Path:
    """An earlier page may be replaced, since it can be made again."""
    page = Path(path).expanduser()
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise InputError(f"A report is one HTML file, and {page} is none. Give a name that ends in .html.")
    if page.exists() and not forced_rewrite and _MARK not in page.read_bytes():
        raise InputError(f"{page} exists and is not a report. Choose another name, or replace it with forced_rewrite.")
    return page


def write_page(subjects: Sequence[Any], path: str | os.PathLike[str] | None, forced_rewrite: bool = False) -> Path:
    """A model brings its training and every benchmark that was run on it."""
    models, reports = dict[str, Handle](), list[tuple[str, Report]]()
    for subject in subjects:
        if isinstance(subject, Handle):
            name = subject.model_name + f" ({len(models) + 1})" * (subject.model_name in models)
            models[name] = subject
            reports += [(name, kept(path)) for path in paths_of(subject._files)]
        elif isinstance(subject, Comparison):
            reports += subject.reports.items()
        elif isinstance(subject, Report):
            reports.append((subject.record.get("model", {}).get("name", "answers"), subject))
        else:
            raise InputError(f"A report is of models, benchmarks' reports or comparisons, not of {subject!r:.60}.")
    names = list(dict.fromkeys([*models, *(name for name, _ in reports)]))
    runs = [run_section(name, model._files) for name, model in models.items()]
    if not reports and not any(run["lineage"] for run in runs):
        raise InputError(
            f"There is nothing to report on {', '.join(names) or 'no model'}. Train or benchmark it first."
        )
    stem = "-and-".join(plain_name(name).replace(":", "-") for name in names)[:120]
    page = check_page(output_root() / "reports" / f"{stem}.html" if path is None else path, forced_rewrite)
    environment = Environment(
        loader=PackageLoader("tutelage", "pages"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    content = environment.get_template("page.html.jinja").render(
        names=names,
        runs=runs,
        curves=curves({name: model._files for name, model in models.items()}),
        benchmarks=list(map(benchmark_section, grouped(reports))),
    )
    with atomic(page) as scratch:
        scratch.write_text(content, encoding="utf-8", errors="replace")
    return page
