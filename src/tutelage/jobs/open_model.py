"""A model in use: its renderer and its network, each made when first needed."""

from functools import cached_property
from typing import Any

from tutelage.errors import InputError
from tutelage.network.base import Network
from tutelage.network.families import context_length, position_limit
from tutelage.network.loading import Loader
from tutelage.render import Renderer, choose_template


class OpenModel:
    def __init__(self, loader: Loader, *, training: bool = False) -> None:
        self.loader, self._training = loader, training
        self.files, self.options = files, options = loader.files, loader.options
        self.template_kwargs = files.manifest.get("template_kwargs", {}) | (options.template_kwargs or {})
        self.position_limit = position_limit(self.loader.config)
        self.context = max(context_length(self.loader.config), files.manifest.get("max_length", 0))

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
            training=self._training,
            saved=self.files.manifest.get("template"),
        )
        renderer = Renderer(
            tokenizer,
            kind,
            template_kwargs=self.template_kwargs,
            decoder_prefix=self._decoder_prefix() if encoder_decoder else None,
            stop_ids=self.stop_ids,
            training=self._training,
        )
        for name in self.options.template_kwargs or ():
            if not renderer.reads(name):
                raise InputError(f"template_kwargs sets {name!r}, which the chat template never reads. Leave it out.")
        return renderer

    @cached_property
    def network(self) -> Network:
        return self.loader.network(self.least_vocabulary)[0]

    def network_for(self, backend: str) -> Network:
        return self.network

    @property
    def least_vocabulary(self) -> int:
        """The rows that the embedding must have for tokens added just now, or with an adapter."""
        return len(self.renderer.tokenizer) if self.renderer.added_ids or self.files.is_adapter else 0

    def identity(self) -> dict[str, Any]:
        return {"weights": self.files.fingerprint, "precision": self.options.precision, **self.renderer.identity()}

    def generation_config_after_training(self) -> Any:
        """The tokens only: the parent's penalties, beams and minimum lengths would give other answers elsewhere."""
        names = ("bos_token_id", "pad_token_id", "decoder_start_token_id", "forced_bos_token_id")
        tokens = {name: getattr(self.loader.generation_config, name) for name in names}
        return type(self.loader.generation_config)(**tokens, eos_token_id=self.renderer.stop_ids)

    def _decoder_prefix(self) -> list[int]:
        settings, config = self.loader.generation_config, self.loader.config
        start = settings.decoder_start_token_id
        prefix = [config.decoder_start_token_id if start is None else start, settings.forced_bos_token_id]
        return [token for token in prefix if token is not None]
