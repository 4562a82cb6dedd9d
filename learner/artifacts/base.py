"""Finds the base model at a pinned revision, and loads its config, tokenizer and weights."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import huggingface_hub
import transformers

from skerry.common import documents
from skerry.common.config.locations import cache_folder
from skerry.common.config.pinning import MODEL_FILES
from skerry.common.errors import SkerryError, first_line


@dataclass(frozen=True)
class Base:
    """A folder, or a Hub id at one commit."""

    MARKER: ClassVar[str] = "config.json"
    """A file that every such model has."""

    name: str
    revision: str | None
    trust_remote_code: bool
    """It comes only from this machine's own command line."""
    is_prefetched: bool = False
    """If so the Hub is not asked, since each request would be slow to fail with no internet."""

    @classmethod
    def find(
        cls, name: str, revision: str | None, trust_remote_code: bool, refresh: bool = False
    ) -> Self:
        transformers.logging.disable_progress_bar()
        if Path(name).is_dir():
            return cls(name, None, trust_remote_code)
        receipt = _receipt(name, revision)
        if not refresh and receipt.exists() and (folder := Path(receipt.read_text())).is_dir():
            return cls(name, folder.name, trust_remote_code, is_prefetched=True)
        with loading(name):
            config = transformers.utils.cached_file(name, cls.MARKER, revision=revision)
        return cls(name, Path(config).parent.name, trust_remote_code)

    def load(self, kind: Any, **options: Any) -> Any:
        with loading(self.name):
            return kind.from_pretrained(
                self.name,
                revision=self.revision,
                trust_remote_code=self.trust_remote_code,
                local_files_only=self.is_prefetched,
                **options,
            )

    def tokenizer(self) -> Any:
        return self.load(transformers.AutoTokenizer)

    def config(self) -> Any:
        config = self.load(transformers.AutoConfig)
        # transformers would download and run a kernel that a config names by its Hub id.
        for part in (config, config.get_text_config()):
            if "/" in str(part._attn_implementation) and not self.trust_remote_code:
                raise _needs_trust(self.name)
        return config

    def folder(self, weights: bool) -> Path:
        """The folder with the model's files. A Hub model is downloaded first."""
        if self.revision is None:
            return Path(self.name)
        folder = self._download([it for it in MODEL_FILES if weights or it != "*.safetensors"])
        if weights and not any(folder.glob("*.safetensors")):
            self._download(["pytorch_model*.bin"])
        return folder

    def _download(
        self, patterns: list[str], ignored: Sequence[str] = ("*/*", "consolidated*")
    ) -> Path:
        with loading(self.name):
            return Path(
                huggingface_hub.snapshot_download(
                    self.name,
                    revision=self.revision,
                    allow_patterns=patterns,
                    ignore_patterns=list(ignored),
                    local_files_only=self.is_prefetched,
                )
            )


def prefetch(name: str, revision: str | None, weights: bool, kind: type[Base] = Base) -> Path:
    """Downloads the revision's current commit, and pins the revision to it on this machine."""
    base = kind.find(name, revision, trust_remote_code=False, refresh=True)
    folder = base.folder(weights)
    for alias in (revision, base.revision) if base.revision and weights else ():
        _receipt(name, alias).parent.mkdir(parents=True, exist_ok=True)
        documents.replace_file(_receipt(name, alias), str(folder).encode())
    return folder


def _receipt(name: str, revision: str | None) -> Path:
    return cache_folder() / "prefetched" / hashlib.sha256(f"{name}@{revision}".encode()).hexdigest()


def _needs_trust(name: str) -> SkerryError:
    return SkerryError(
        f"The model {name} runs its own code. To allow that, pass --trust-remote-code."
    )


@contextlib.contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        if "trust_remote_code" in str(error):
            raise _needs_trust(name) from None
        raise SkerryError(f"Cannot load the model {name}: {first_line(error)}") from None
