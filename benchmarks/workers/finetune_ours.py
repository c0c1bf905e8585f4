"""One whole `finetune` call, or its dry run."""

import time
from typing import Any

import torch

import tutelage.jobs.dry_run  # noqa: F401 (a dry run cannot foretell its imports)
from benchmarks.workers.protocol import read_request, write_reply
from tutelage import Model


def main() -> None:
    work, start = read_request(), time.perf_counter()
    result: Any = Model(work["model"], precision=work["precision"]).finetune(work["rows"], **work["options"])
    seconds = time.perf_counter() - start
    if work["options"].get("dry_run"):
        write_reply(seconds=seconds, forecast=result.seconds, peak_bytes=result.peak_bytes)
    else:
        on_device = torch.cuda.max_memory_reserved() if torch.cuda.is_available() else None
        write_reply(seconds=seconds, history=result.history, device_bytes=on_device)


if __name__ == "__main__":
    main()
