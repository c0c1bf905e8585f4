"""Generation by vLLM's offline engine. Settings are arguments of its `LLM`."""

import json
from importlib.metadata import version
from pathlib import Path

from benchmarks.workers.generate_timed import time_generation
from benchmarks.workers.protocol import Answers, Generation, read_generation


def main() -> None:
    import vllm

    work, settings = read_generation()
    longest = max(map(len, [*work.warm_up, *work.prompts])) + work.max_tokens
    # Rounded up where the model has the positions, so that jobs share one compiled model.
    usual = json.loads(Path(work.model, "config.json").read_bytes()).get("n_positions", 2048)
    engine = vllm.LLM(work.model, max_model_len=max(longest, usual), **settings)

    def generate(work: Generation) -> Answers:
        prompts = [{"prompt_token_ids": ids} for ids in work.prompts]
        results = engine.generate(prompts, vllm.SamplingParams(**work.sampling, detokenize=False), use_tqdm=False)
        return [list(answer.token_ids) for result in results for answer in result.outputs]

    time_generation(work, generate, {"vllm": vllm.__version__, "torch": version("torch")})


if __name__ == "__main__":
    main()
