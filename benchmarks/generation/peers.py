"""Where each peer is, and how it is started with some settings.

Of a peer's settings, `peer` names it, `dtype` is its weights' format, and names in capitals are environment variables.
"""

import hashlib
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.errors import BenchmarkError
from benchmarks.models import MADE
from benchmarks.processes import run_worker
from benchmarks.workers.protocol import Generation, Settings

VLLM, LLAMA, CTRANSLATE2, TRANSFORMERS = "vllm", "llama.cpp", "ctranslate2", "transformers"
WORKERS = {
    VLLM: "generate_vllm",
    LLAMA: "generate_llama",
    CTRANSLATE2: "generate_ctranslate2",
    TRANSFORMERS: "generate_transformers",
}
_LLAMA_SERVER = "build/bin/llama-server"
# Without the first three, vLLM reaches for outside addresses.
_VLLM_VARIABLES = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "3",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


@dataclass(frozen=True)
class Peers:
    python: Path  # has CTranslate2, transformers and what llama.cpp's converter needs
    vllm_python: Path | None
    llama_cpp: Path | None  # its source folder, built
    threads: int

    def why_absent(self, peer: str) -> str | None:
        if peer == VLLM and not self.vllm_python:
            return "vLLM was not run: give --vllm-python a Python that has it."
        if peer == LLAMA and not (self.llama_cpp and (self.llama_cpp / _LLAMA_SERVER).is_file()):
            return f"llama.cpp was not run: give --llama-cpp its source folder, with {_LLAMA_SERVER} built in it."
        return None

    def run(self, work: Generation, settings: Settings) -> tuple[dict[str, Any], float, int]:
        """As `run_worker`. The work's model is a folder, and converting it is not timed."""
        peer, python = settings["peer"], self.python
        variables = {"HF_HUB_OFFLINE": "1"} | {name: str(value) for name, value in settings.items() if name.isupper()}
        options = {name: value for name, value in settings.items() if name != "peer" and not name.isupper()}
        if peer == VLLM and self.vllm_python:
            python, variables = self.vllm_python, _VLLM_VARIABLES | {"OMP_NUM_THREADS": str(self.threads)} | variables
        elif peer == LLAMA and self.llama_cpp:
            dtype = options.pop("dtype")
            converter = [str(self.llama_cpp / "convert_hf_to_gguf.py"), work.model, "--outtype", dtype, "--outfile"]
            work = replace(work, model=self._converted(work.model, f"{dtype}.gguf", converter))
            options |= {"program": str(self.llama_cpp / _LLAMA_SERVER), "threads": self.threads}
        elif peer == CTRANSLATE2:  # which changes the weights' format as it loads them
            converter = ["-m", "ctranslate2.converters.transformers", "--model", work.model, "--output_dir"]
            work = replace(work, model=self._converted(work.model, "ctranslate2", converter))
            options["threads"] = self.threads
        return run_worker(python, WORKERS[peer], {"work": asdict(work), "settings": options}, variables)

    def _converted(self, model: str, kind: str, converter: list[str]) -> str:
        files = [(str(path), path.stat().st_mtime_ns) for path in sorted(Path(model).iterdir())]
        target = MADE / f"{hashlib.sha256(repr(files).encode()).hexdigest()[:12]}-{kind}"
        if not target.exists():
            print(f"Converting the model to {target}", file=sys.stderr)
            MADE.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=MADE) as folder:  # an interrupted conversion is done again
                partial = Path(folder, kind)
                done = subprocess.run([self.python, *converter, partial], capture_output=True, text=True)
                if done.returncode:
                    raise BenchmarkError("\n".join([f"Converting to {kind} failed:", *done.stderr.splitlines()[-20:]]))
                os.replace(partial, target)
        return str(target)
