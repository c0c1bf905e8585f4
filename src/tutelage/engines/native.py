"""The built-in engine: batches of like length, decoded with a cache on the network that training uses."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from tutelage.engines.requests import Completion, Request
from tutelage.engines.sampling import sample
from tutelage.errors import RunError
from tutelage.network import hardware
from tutelage.network.base import Network
from tutelage.options import GenerateOptions
from tutelage.progress import Progress

_ROWS = {"cpu": 64, "cuda": 512, "mps": 64}
_CACHE_SHARE = 0.5


class NativeEngine:
    def __init__(self, network: Network, has_ended: Callable[[list[int]], bool], batch_scale: float = 1) -> None:
        self._network, self._has_ended = network, has_ended
        self._most_rows = max(1, int(_ROWS[network.device.type] * batch_scale))

    def generate(self, requests: Sequence[Request], options: GenerateOptions, progress: Progress) -> list[Completion]:
        """One completion for each request, in order, with its tokens but not yet its text."""
        completions = [Completion(logprobs=[] if options.logprobs else None) for _ in requests]
        with hardware.reusing_memory(self._network.device):
            for batch in self._batches(requests):
                rows = [(requests[index], completions[index]) for index in batch]
                try:
                    self._decode(rows, options, progress)
                except torch.OutOfMemoryError:
                    raise RunError(
                        f"The {self._network.device} ran out of memory on a batch of {len(rows)}. Lower max_tokens, or "
                        "use inference with a negative batch_size_multiplier_log2."
                    ) from None
        return completions

    def _batches(self, requests: Sequence[Request]) -> Iterator[list[int]]:
        """Longest first, each as large as the memory for its longest possible answers allows."""
        network = self._network
        tokens = _CACHE_SHARE * hardware.free_memory(network.device) / network.cache_bytes_per_token()
        lengths = [network.footprint([request.prompt]) for request in requests]
        waiting = sorted(range(len(requests)), key=lambda index: (-lengths[index], requests[index].prompt.order()))
        most_new = max(request.max_tokens for request in requests)
        while waiting:
            rows = int(np.clip(tokens // (lengths[waiting[0]] + most_new), 1, self._most_rows))
            rows = -(-len(waiting) // -(-len(waiting) // rows))  # so that no last batch is nearly empty
            prompt = len(requests[waiting[0]].prompt.tokens)
            too_wide = (prompt + requests[index].max_tokens > network.widest_batch for index in waiting[:rows])
            rows = max(1, next((row for row, stop in enumerate(too_wide) if stop), rows))
            batch, waiting = waiting[:rows], waiting[rows:]
            yield sorted(batch, key=lambda index: network.packing_order(requests[index].prompt))

    def _decode(self, rows: list[tuple[Request, Completion]], options: GenerateOptions, progress: Progress) -> None:
        running = [(request, completion, np.random.default_rng(request.seed)) for request, completion in rows]

        def choose(logits: Tensor) -> tuple[Tensor, list[int]]:
            nonlocal running
            best, tokens = logits.max(-1)
            if not best.isfinite().all():
                raise RunError("The model's outputs overflowed. Try precision='fp32', or an earlier checkpoint.")
            if options.temperature:
                uniform = torch.tensor([random.random() for *_, random in running], device=logits.device)
                tokens = sample(logits, uniform, options)
            logprobs = logits.log_softmax(-1).gather(1, tokens[:, None]).flatten().tolist() if options.logprobs else []
            going_on = []
            for row, ((request, completion, _), token) in enumerate(zip(running, tokens.tolist(), strict=True)):
                completion.token_ids.append(token)
                if completion.logprobs is not None:
                    completion.logprobs.append(logprobs[row])
                if self._has_ended(completion.token_ids):
                    completion.finish_reason = "stop"
                elif len(completion.token_ids) < request.max_tokens:
                    going_on.append(row)
            progress.advance(0 if going_on else len(rows))  # early finishers say nothing of the time left
            going_on = _with_gaps_filled(going_on)
            running = [running[row] for row in going_on]
            return tokens, going_on

        self._network.decode([request.prompt for request, _ in rows], choose, max(row[0].max_tokens for row in rows))


def _with_gaps_filled(rows: list[int]) -> list[int]:
    """The last rows take the places of those that left, so that the others' caches stay where they are."""
    staying, last = set(rows), reversed(rows)
    return [place if place in staying else next(last) for place in range(len(rows))]
