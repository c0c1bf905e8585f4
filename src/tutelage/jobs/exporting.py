"""`export` and `push_to_hub`."""

import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tutelage.errors import InputError
from tutelage.export.architectures import architecture_of, context_of
from tutelage.export.card import card, public_lineage, trained_system
from tutelage.export.destinations import (
    CARD,
    card_digest,
    check_apart,
    checked_path,
    file_is_done,
    folder_is_done,
    has_own_card,
    stamp_of,
)
from tutelage.export.gguf_file import write_gguf
from tutelage.export.hub import Repository
from tutelage.export.modelfile import modelfile, ollama_difference
from tutelage.export.privacy import clean_configurations
from tutelage.export.vocabulary import Vocabulary
from tutelage.files import atomic, output_root, scratch_path, writing
from tutelage.jobs.judging import OpenJudge
from tutelage.jobs.open_model import OpenModel
from tutelage.network.quantization import BITS
from tutelage.options import ExportOptions, PushOptions
from tutelage.progress import say
from tutelage.slots import holding, put
from tutelage.store.manifest import read_manifest, write_manifest


def export(open_model: Callable[[], OpenModel], name: str, path: Any, options: ExportOptions) -> Path:
    path = checked_path(path, options)
    job = _Export(open_model(), name, options)
    check_apart(path, job.model.files)
    with holding(path):
        is_new = job.into_file(path) if path.suffix.lower() == ".gguf" else job.into_folder(path)
    say(f"Wrote {path}." if is_new else f"{path} already holds this export.")
    return path


def push_to_hub(open_model: Callable[[], OpenModel], name: str, repo_id: str, options: PushOptions) -> str:
    if not isinstance(repo_id, str):
        raise InputError(f"repo_id must be a text such as OWNER/NAME, not {repo_id!r:.60}.")
    job = _Export(open_model(), name, ExportOptions())
    repository = Repository(repo_id, options.private)
    with writing(output_root()):
        output_root().mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".upload-", dir=output_root()) as scratch:  # /tmp is often too small
            job.into_folder(folder := Path(scratch, "model"))
            repository.upload(folder)
    return repository.url


def check_exportable(config: Any, is_judge: bool, precision: str, options: ExportOptions) -> None:
    if precision in BITS:
        raise InputError(
            f"precision={precision!r} cannot be exported. Leave it out, and for a small file set format to gguf and "
            "quantization to q8_0 or q4_0."
        )
    if options.format == "gguf":
        if is_judge:
            raise InputError("A reward model or classifier cannot be exported as gguf. Export it as hf.")
        architecture_of(config)


class _Export:
    def __init__(self, model: OpenModel, name: str, options: ExportOptions) -> None:
        self.model, self._name, self._forced = model, name, options.forced_rewrite
        self._quantization = (options.quantization or "f16") if options.format == "gguf" else None
        check_exportable(model.loader.config, isinstance(model, OpenJudge), model.options.precision, options)
        kind, manifest = model.renderer.saved_kind, model.files.manifest
        # A model without a template stays free to learn one.
        is_chosen = model.options.template_type != "auto" or "template" in manifest
        model.keeps_template = kind != "plain" or is_chosen or model.loader.config.is_encoder_decoder
        self._settings: dict[str, Any] = {key: manifest[key] for key in ("seq_len", "max_length") if key in manifest}
        self._settings |= {"template": kind} if kind and model.keeps_template else {}
        self._settings["template_kwargs"] = model.template_kwargs
        identity = model.identity() | {"precision": None, "base": model.files.base.fingerprint, "stops": model.stop_ids}
        self._stamp = stamp_of(identity | {"settings": self._settings, "quantization": self._quantization})

    def into_folder(self, path: Path) -> bool:
        """Returns whether it had to be written."""
        if folder_is_done(path, self._stamp, self._forced):
            self._update_card(path)
            return False
        with atomic(path, put) as scratch:
            scratch.mkdir()
            if self._quantization:
                instructions = self._modelfile("model.gguf")
                self._write_gguf(scratch / "model.gguf", path)
                if instructions:
                    (scratch / "Modelfile").write_text(instructions, encoding="utf-8", newline="")
            else:
                self.model.loader.save_merged(self.model.least_vocabulary, scratch)
                self.model.describe(scratch)
                clean_configurations(scratch)
            self._describe(scratch, [CARD, *sorted(each.name for each in scratch.iterdir())])
            folder_is_done(path, self._stamp, self._forced)  # something may have been put there since
        return True

    def into_file(self, path: Path) -> bool:
        beside = path.with_suffix(".Modelfile")
        has_weights, has_modelfile = (file_is_done(each, self._stamp, self._forced) for each in (path, beside))
        instructions = None if has_modelfile else self._modelfile(path.name)
        if not has_weights:
            with atomic(path) as scratch:
                self._write_gguf(scratch, path)
                if not has_modelfile:
                    beside.unlink(missing_ok=True)  # so that a kill cannot leave it with the new weights
        if instructions:
            with atomic(beside) as scratch:
                scratch.write_text(instructions, encoding="utf-8", newline="")
        return not has_weights or bool(instructions)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.model.renderer)

    def _modelfile(self, gguf_name: str) -> str | None:
        model = self.model
        text = modelfile(
            gguf_name,
            model.renderer,
            adds_bos=self._vocabulary.adds_bos,
            context=context_of(model.loader.config),
            system=trained_system(model.files),
            stamp=self._stamp,
        )
        if text is None:
            say("No Modelfile is written, as this chat template could not be translated for Ollama.")
        elif difference := ollama_difference(model.loader.config.model_type, self._vocabulary.splitter):
            say(f"Ollama 0.24 {difference}, so its answers may differ. llama.cpp's do not.")
        return text

    def _write_gguf(self, path: Path, held: Path) -> None:
        model, vocabulary = self.model, self._vocabulary
        assert self._quantization
        for stop in model.renderer.stop_texts:
            say(f"{stop} is no token of this model, so requests to llama.cpp need it as a stop text.")
        merged = scratch_path(held)  # so that what a kill leaves is cleared when that name is next held
        try:
            model.loader.save_merged(model.least_vocabulary, merged)
            write_gguf(merged, path, model.renderer, vocabulary, self._quantization, self._stamp)
        finally:
            shutil.rmtree(merged, ignore_errors=True)

    def _describe(self, folder: Path, names: list[str]) -> None:
        with atomic(folder / CARD) as scratch:
            scratch.write_text(self._card, encoding="utf-8", newline="")
        record = {"stamp": self._stamp, "files": names, "card": card_digest(self._card.encode())}
        write_manifest(folder, self._settings | {"ancestors": public_lineage(self.model.files), "export": record})

    def _update_card(self, folder: Path) -> None:
        """With later scores, unless the user has edited it."""
        record = read_manifest(folder)["export"]
        if not has_own_card(folder) and record["card"] != card_digest(self._card.encode()):
            self._describe(folder, record["files"])

    @cached_property
    def _card(self) -> str:
        model, template = self.model, self._settings.get("template")
        if self._quantization:
            use = "gguf"
        elif isinstance(model, OpenJudge):
            use = "chat judge" if model.loader.is_decoder else "pair judge"
        else:
            use = "seq2seq" if model.loader.config.is_encoder_decoder else "chat" if template else "text"
        return card(self._name, model.files, use, template)
