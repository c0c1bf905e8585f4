"""Generation by CTranslate2, which sorts the prompts into batches by length."""

import json
import sys
from pathlib import Path

from benchmarks.workers.generate_timed import time_generation
from benchmarks.workers.protocol import Answers, Generation, read_generation, shared_length


def main() -> None:
    sys.modules.update(dict.fromkeys(["torch", "transformers"]))  # type: ignore[arg-type]  # for its converters only
    import ctranslate2

    work, settings = read_generation()
    shared = Path(work.model, "shared_vocabulary.json")
    encoder_decoder = shared.exists()
    words = json.loads((shared if encoder_decoder else shared.with_name("vocabulary.json")).read_bytes())
    ids = {word: index for index, word in enumerate(words)}
    replicas = settings.get("replicas", 1)
    engine = (ctranslate2.Translator if encoder_decoder else ctranslate2.Generator)(
        work.model,
        device="auto",
        compute_type=settings["dtype"],
        inter_threads=replicas,
        intra_threads=max(1, settings["threads"] // replicas),
    )

    def generate(work: Generation) -> Answers:
        prompts = [[words[token] for token in prompt] for prompt in work.prompts for _ in range(work.n)]
        options = {"beam_size": 1, "max_batch_size": settings.get("batch", 0), "return_end_token": True}
        if work.temperature:
            options |= {"sampling_topk": 0, "sampling_topp": work.top_p, "sampling_temperature": work.temperature}
        if encoder_decoder:
            lengths = {"max_decoding_length": work.forced + work.max_tokens}
            lengths |= {"min_decoding_length": work.forced + work.min_tokens}
            options |= {"target_prefix": [["<s>"]] * len(prompts)} if work.forced else {}
            results = engine.translate_batch(prompts, max_input_length=0, **lengths, **options)
            return [[ids[word] for word in result.hypotheses[0][work.forced :]] for result in results]
        if settings.get("static_prompt"):
            length = min(shared_length(prompts), min(map(len, prompts)) - 1)
            options["static_prompt"], prompts = prompts[0][:length], [prompt[length:] for prompt in prompts]
        lengths = {"max_length": work.max_tokens, "min_length": work.min_tokens}
        results = engine.generate_batch(prompts, include_prompt_in_result=False, **lengths, **options)
        return [result.sequences_ids[0] for result in results]

    time_generation(work, generate, {"ctranslate2": ctranslate2.__version__})


if __name__ == "__main__":
    main()
