"""`rate-limit`: how much of an allowed rate we use through faults. `serve`: our server against our engine."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.data import SMOLLM2, SUMMARIZE, dialogues
from benchmarks.processes import OUR_PYTHON, run_worker
from benchmarks.remote.stand_in import StandIn
from benchmarks.tables import Listing

JOBS = ("rate-limit", "serve")
_REQUESTS, _RPM, _WORDS = 2000, 3000, 20
_CLIENTS, _PROMPTS, _TOKENS = 32, 128, 64


def measure(job: str, data: Path, model: str | None, precision: str, rounds: int) -> Listing:
    if job == "serve":
        return _serve(data, model or SMOLLM2, precision, rounds)
    tpm = 2 * _WORDS * _RPM  # a word is a token, and the answer is as long as the prompt
    rows = [
        _through_faults("requests, learnt", {"rpm": _RPM}, []),
        _through_faults("requests, given", {"rpm": _RPM, "states_limits": False}, ["--rpm", str(_RPM)]),
        _through_faults("tokens, learnt", {"tpm": tpm}, []),
        _through_faults(
            "tokens with max_tokens counted, learnt", {"tpm": (_WORDS + 64) * _RPM, "counts_the_cap": True}, []
        ),
        _through_faults("requests, learnt, killed halfway", {"rpm": _RPM}, [], is_killed=True),
    ]
    return Listing(job, rows, all(row["in order"] and (not row["bought twice"] or row is rows[-1]) for row in rows))


def _through_faults(name: str, limits: dict[str, Any], flags: list[str], is_killed: bool = False) -> dict[str, Any]:
    """The time runs from each process's first request to its end."""
    prompts, seconds = [f"{number} " + "word " * (_WORDS - 2) + "end" for number in range(_REQUESTS)], 0.0
    with tempfile.TemporaryDirectory() as folder, StandIn(**limits, fault_share=0.04, latency=0.2, stall=2) as server:
        Path(folder, "rows.json").write_text(json.dumps([{"prompt": each} for each in prompts]))
        command = [str(OUR_PYTHON), "-m", "tutelage", "inference", "openai:stand-in", "rows.json", *flags]
        command += ["--base-url", server.url, "--output", "out.jsonl", "--max-tokens", "64", "--timeout", "1"]
        for last in [_REQUESTS // 2] * is_killed + [_REQUESTS + 1]:
            with subprocess.Popen(command, cwd=folder, env=os.environ | {"TUTELAGE_OUTPUT": folder}) as process:
                before, start = len(server.requests), None
                while process.poll() is None and len(server.answered) < last:
                    start = start or (time.monotonic() if len(server.requests) > before else None)
                    time.sleep(0.01)
                process.kill()
            seconds += time.monotonic() - (start or 0)
            time.sleep(server.stall)  # for the requests that it left in flight
        rows = map(json.loads, Path(folder, "out.jsonl").read_text().splitlines())
        is_in_order = [row["predict"] for row in rows] == [each.upper() for each in prompts]
    return {
        "limit": name,
        "s": round(seconds, 1),
        "share of the allowed rate": f"{_REQUESTS / seconds / (_RPM / 60):.1%}",
        "faults": server.faults.total() - server.faults["limit"],
        "over the limit": server.faults["limit"],
        "in order": is_in_order,
        "bought twice": server.answered.total() - _REQUESTS,
    }


def _serve(data: Path, model: str, precision: str, rounds: int) -> Listing:
    prompts = [SUMMARIZE.format(**row) for row in dialogues(data, _PROMPTS + 8)]
    work: dict[str, Any] = {"model": model, "precision": precision, "tokens": _TOKENS, "clients": _CLIENTS}
    work |= {"warm_up": prompts[_PROMPTS:], "prompts": prompts[:_PROMPTS]}
    runs: dict[str, list[dict[str, Any]]] = {"offline": [], "served": [], "streamed": []}
    for _ in range(rounds):
        for way, own in runs.items():
            own.append(run_worker(OUR_PYTHON, "serve_ours", work | {"way": way})[0])
    seconds = {way: min(run["seconds"] for run in own) for way, own in runs.items()}
    expected = runs["offline"][0]["texts"]
    equal = {way: sum(map(str.__eq__, own[0]["texts"], expected)) for way, own in runs.items()}
    rows = [
        {
            "way": way,
            "s": round(own, 1),
            "new tokens a second": round(_PROMPTS * _TOKENS / own),
            "share of offline": f"{seconds['offline'] / own:.1%}",
            "equal answers": equal[way],
        }
        for way, own in seconds.items()
    ]
    return Listing("serve", rows, min(equal.values()) >= _PROMPTS * (0.95 if precision == "fp32" else 0.25))
