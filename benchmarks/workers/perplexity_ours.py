"""The perplexity of some passages under Tutelage, at one precision."""

from math import exp

from transformers import AutoTokenizer

from benchmarks.workers.protocol import read_request, write_reply
from tutelage import Model


def main() -> None:
    request = read_request()
    openings, rests = map(list, zip(*request["passages"], strict=True))
    logprobs = Model(request["model"], precision=request["precision"]).logprobs(openings, rests, raw=True)
    tokenizer = AutoTokenizer.from_pretrained(request["model"])
    tokens = sum(len(tokenizer.encode(rest, add_special_tokens=False)) for rest in rests)
    write_reply(perplexity=exp(-sum(logprobs) / tokens), tokens=tokens)


if __name__ == "__main__":
    main()
