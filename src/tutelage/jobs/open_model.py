"""A model in use: its renderer and its network, each made when first needed."""

import gc
import math
import threading
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from tutelage.data import Conversation
from tutelage.engines.engine import Engine
from tutelage.engines.native import NativeEngine
from tutelage.engines.padded import PaddedEngine
from tutelage.engines.schema import Vocabulary
from tutelage.errors import InputError
from tutelage.files import writing
from tutelage.jobs.answerer import Job
from tutelage.jobs.generating import EngineSampler
from tutelage.jobs.prompts import rendered_prompt
from tutelage.jobs.servers import Servers, Work
from tutelage.network.base import Network
from tutelage.network.families import context_length, position_limit
from tutelage.network.loading import Loader
from tutelage.network.packed import PackedNetwork
from tutelage.network.plain import PlainNetwork
from tutelage.options import BackendOptions, GenerateOptions
from tutelage.remote.cost import Prices, given_prices
from tutelage.render import Renderer, choose_template
from tutelage.render.messages import Tools
from tutelage.store.manifest import FORMAT_VERSION, MANIFEST, read_manifest, write_json


class OpenModel:
    counts_exactly = True

    def __init__(self, loader: Loader, *, teaching: bool = False, name: str | None = None) -> None:
        """With `teaching`, it is about to be trained on given answers, and so can learn a template.

        One without a `name` is in training, so no server has its weights.
        """
        self.loader, self._teaching = loader, teaching
        self.files, self.options = files, options = loader.files, loader.options
        self.template_kwargs = files.manifest.get("template_kwargs", {}) | (options.template_kwargs or {})
        self.position_limit = position_limit(self.loader.config)
        self.context = max(context_length(self.loader.config), files.manifest.get("max_length", 0))
        self.network: Network | None = None  # training puts its own here
        self._native: NativeEngine | None = None
        self._padded = False  # whether a back end has asked for that
        self._loading = threading.RLock()
        self.keeps_template = True  # whether a model trained from this one is saved with it
        self.continues_prompts = not loader.config.is_encoder_decoder
        self.servers, self._is_servable = Servers(loader, name or "", self._save_merged), name is not None

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens that the model has learnt to end with."""
        ids = self.loader.generation_config.eos_token_id
        return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)

    @cached_property
    def renderer(self) -> Renderer:
        tokenizer, encoder_decoder = self.loader.tokenizer(), self.loader.config.is_encoder_decoder
        kind = choose_template(
            tokenizer,
            str(self.options.template_type),
            encoder_decoder=encoder_decoder,
            instructed=self.options.is_instruct_finetuned,
            training=self._teaching,
            saved=self.files.manifest.get("template"),
        )
        renderer = Renderer(
            tokenizer,
            kind,
            template_kwargs=self.template_kwargs,
            decoder_prefix=self._decoder_prefix() if encoder_decoder else None,
            stop_ids=self.stop_ids,
            training=self._teaching,
        )
        for name in self.options.template_kwargs or ():
            if not renderer.reads(name):
                raise InputError(f"template_kwargs sets {name!r}, which the chat template never reads. Leave it out.")
        return renderer

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.renderer.tokenizer, self.renderer.stop_ids)

    def network_for(self, backend: str) -> Network:
        """transformers' own attention needs a network of its own, which takes the other's place in memory."""
        # What is loaded outlasts the call, and so must not depend on the modes that the caller is in.
        with self._loading, torch.inference_mode(False), torch.autocast(self.loader.device.type, enabled=False):
            unpackable = self.loader.why_unpackable
            if backend == "native" and unpackable:
                raise InputError(f"The built-in engine cannot run this model: {unpackable}. Set backend to auto.")
            padded = not unpackable and backend in ("transformers", "serial")
            if self.network is None or padded != self._padded:
                self._drop_network()
                self.network = self.loader.sampling_network(self.least_vocabulary, padded or bool(unpackable))
                self._padded = padded
            return self.network

    def engine_for(self, options: BackendOptions, work: Work = Work()) -> Engine:  # noqa: B008
        with self._loading:
            remote = self._is_servable and self.servers.engine(options, work, self._drop_network)
            return remote or self.engine(options.backend)

    def engine(self, backend: str) -> NativeEngine | PaddedEngine:
        with self._loading:
            network = self.network_for(backend)
            if isinstance(network, PlainNetwork):
                return PaddedEngine(network, serial=backend == "serial")
            assert isinstance(network, PackedNetwork)
            self._native = self._native or NativeEngine(network)
            return self._native

    def sampler(self, options: GenerateOptions, job: Job = Job()) -> EngineSampler:  # noqa: B008
        if self._is_servable:
            self.servers.check(options)
        return EngineSampler(self, options, job)

    @property
    def is_plain(self) -> bool:
        return self.renderer.saved_kind == "plain"

    def reference(self, text: str, tool_calls: Tools) -> str:
        return self.renderer.reference(text, tool_calls)

    def count_tokens(self, text: str) -> int:
        return len(self.renderer.tokenizer.tokenize(text, verbose=False))

    def asked(self, chat: Conversation, options: GenerateOptions) -> tuple[str, int]:
        prompt = rendered_prompt(self.renderer, chat, options, None)
        return self.renderer.tokenizer.decode(ids := prompt.source or prompt.tokens), len(ids)

    def default_cap(self, usual: int) -> int:
        return usual

    def prices(self, options: GenerateOptions) -> Prices:
        return given_prices(*options.prices or (0, 0))

    def limits(self) -> tuple[float, float]:
        return math.inf, math.inf

    @property
    def least_vocabulary(self) -> int:
        """The rows that the embedding must have for tokens added just now, or with an adapter."""
        return len(self.renderer.tokenizer) if self.renderer.added_ids or self.files.is_adapter else 0

    def identity(self) -> dict[str, Any]:
        own = {"weights": self.files.fingerprint, "precision": self.options.precision}
        return own | self.renderer.identity() | self.loader.tokens_in_config

    def untrained_ids(self) -> list[int]:
        """A model that does not yet stop at its template's end token has never been trained on that one's tokens."""
        renderer = self.renderer
        if self.loader.config.is_encoder_decoder or (not renderer.added_ids and renderer.end_id in self.stop_ids):
            return []
        return sorted({renderer.end_id, *renderer.control_ids, *renderer.added_ids})

    def describe(self, folder: Path) -> None:
        """Save what goes with trained weights."""
        if self.keeps_template:
            self.renderer.save(folder)
        else:
            self.renderer.tokenizer.save_pretrained(folder)
        # The tokens only: the parent's penalties, beams and minimum lengths would give other answers elsewhere.
        names = ("bos_token_id", "pad_token_id", "decoder_start_token_id", "forced_bos_token_id")
        tokens = {name: getattr(self.loader.generation_config, name) for name in names}
        type(self.loader.generation_config)(**tokens, eos_token_id=self.renderer.stop_ids).save_pretrained(folder)

    def write_template(self, folder: Path) -> None:
        """Into a copy of the model's folder."""
        self.describe(folder)
        asking = {"template": self.renderer.saved_kind, "template_kwargs": self.template_kwargs}
        write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION} | read_manifest(folder) | asking)

    def close(self) -> None:
        self.servers.stop()

    def _drop_network(self) -> None:
        if self.network is not None:
            self.network = self._native = None
            gc.collect()

    def _save_merged(self, folder: Path) -> None:
        with writing(folder):
            self.loader.save_merged(self.least_vocabulary, folder, self.loader.dtype)
            self.describe(folder)

    def _decoder_prefix(self) -> list[int]:
        settings, config = self.loader.generation_config, self.loader.config
        start = settings.decoder_start_token_id
        prefix = [config.decoder_start_token_id if start is None else start, settings.forced_bos_token_id]
        return [token for token in prefix if token is not None]
