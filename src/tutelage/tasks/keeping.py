"""A report as a file, and back."""

import json
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path

from tutelage.data.values import to_json
from tutelage.remote.cost import Cost
from tutelage.store import scores
from tutelage.tasks.report import Group, Report


def keep(report: Report, path: Path) -> None:
    fields = asdict(replace(report, rows=[], units={})) | {"units": report.units}
    scores.write(path, report.to_dict(), chain([json.dumps(fields, default=str)], map(to_json, report.rows)))


def kept(path: Path) -> Report:
    _, fields, *rows = scores.read(path)
    groups = {
        kind: {name: Group(each["count"], each["score"], tuple(each["interval"])) for name, each in own.items()}
        for kind, own in fields["groups"].items()
    }
    intervals = {name: tuple(bounds) for name, bounds in fields["intervals"].items()}
    cost = fields["cost"] and Cost(**fields["cost"])
    fields.update(rows=rows, groups=groups, intervals=intervals, cost=cost)
    return Report(**fields)
