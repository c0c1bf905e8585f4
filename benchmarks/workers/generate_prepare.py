"""Fetches a job's model, and makes the token ids that every peer is given."""

from pathlib import Path

import transformers

from benchmarks.workers.protocol import read_generation, write_reply
from benchmarks.workers.tokens import model_class, prompt_ids


def main() -> None:
    work, _ = read_generation()
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    config = transformers.AutoConfig.from_pretrained(work.model)
    encoder_decoder = config.is_encoder_decoder
    model_class(config).from_pretrained(work.model)  # so that no side pays for a download or a cold disk
    write_reply(
        model=str(Path(transformers.utils.cached_file(work.model, "config.json")).parent),
        warm_up=[prompt_ids(tokenizer, prompt, encoder_decoder) for prompt in work.warm_up],
        prompts=[prompt_ids(tokenizer, prompt, encoder_decoder) for prompt in work.prompts],
    )


if __name__ == "__main__":
    main()
