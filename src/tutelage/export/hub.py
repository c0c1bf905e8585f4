"""A repository on the hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx2
from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError

from tutelage.errors import InputError, RunError

# What an earlier model there may have left, and a loader would take in place of this one's.
_OUTDATED = ["model*.safetensors*", "pytorch_model*.bin*", "adapter_*", "chat_template.jinja"]


class Repository:
    def __init__(self, repo_id: str, private: bool) -> None:
        """Makes it unless it exists, so that a refusal comes before any work."""
        if get_token() is None:
            raise InputError("Uploading needs a token for the hub. Run `hf auth login`, or set HF_TOKEN.")
        self._api, self._name = HfApi(), repo_id
        with self._asking():
            made = self._api.create_repo(repo_id, private=private, exist_ok=True)
            self.url, self._name = str(made), made.repo_id
            if private and not self._api.model_info(self._name).private:
                raise InputError(f"{self._name} exists and is public. Set private=False, or choose another name.")

    def upload(self, folder: Path) -> None:
        with self._asking():
            self._api.upload_folder(
                repo_id=self._name, folder_path=folder, delete_patterns=_OUTDATED, commit_message="Upload the model"
            )

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, RuntimeError, httpx2.HTTPError) as error:
            reason = " ".join(str(error).split())[:300]
            if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403):
                raise InputError(
                    f"The hub does not let this token write {self._name}. Check the owner's name, or run "
                    "`hf auth login` with a token that may write."
                ) from error
            if isinstance(error, ValueError):
                raise InputError(f"Nothing can be uploaded to {self._name!r}: {reason}") from error
            raise RunError(f"The upload to {self._name} failed ({reason}). Run the same command again.") from error
