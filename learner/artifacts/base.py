"""Finds the base model at a pinned revision, and loads its config, tokenizer and weights."""

import contextlib
import hashlib
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, ClassVar, Self

import huggingface_hub
import safetensors
import transformers

from skerry.common import documents
from skerry.common.config.cache import cache_folder
from skerry.common.config.folders import LFS_POINTER, lfs_refusal
from skerry.common.config.pinning import MODEL_FILES, require_model_folder
from skerry.common.config.run import Vocabulary
from skerry.common.errors import SkerryError, first_line, kind_of
from skerry.common.process import progress
from . import hub_kernels

log = logging.getLogger(__name__)

_SCALE = re.compile(r"\.(weight_scale|scale_weight)\w*$")


@dataclass(frozen=True)
class Base:
    """A folder, or a Hub id at one commit."""

    MARKER: ClassVar[str] = "config.json"
    """A file that every such model has."""

    name: str
    revision: str | None
    trust_remote_code: bool
    """Set only from this machine's own command line, and never by the syncer."""
    is_prefetched: bool = False
    """Whether to leave the Hub alone. With no internet, each request would be slow to fail."""
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    allows_missing_weights: bool = False
    overrides: dict[str, Any] = field(default_factory=dict)
    """Values that replace those of the model's config."""
    special_tokens: dict[Any, str] = field(default_factory=dict)
    """Those that replace the tokenizer's own, by their roles."""
    adapter: Path | None = None
    """The folder of an adapter to go on from."""

    @classmethod
    def find(
        cls, name: str, revision: str | None, trust_remote_code: bool, refresh: bool = False
    ) -> Self:
        transformers.logging.disable_progress_bar()
        hub_kernels.import_bitsandbytes()
        if Path(name).is_dir() or Path(name).is_absolute():
            require_model_folder(Path(name), cls.MARKER)
            return cls(name, None, trust_remote_code)
        receipt = _receipt(name, revision)
        if not refresh and receipt.exists() and (folder := Path(receipt.read_text())).is_dir():
            return cls(name, folder.name, trust_remote_code, is_prefetched=True)
        try:
            config = transformers.utils.cached_file(name, cls.MARKER, revision=revision)
        except (OSError, ValueError) as error:
            raise _not_found(name, error) from None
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

    def model(self, kind: Any, **options: Any) -> Any:
        """Loads the weights, and checks the loader's report.

        Qwen Omni's own class cannot return one.
        """
        owner = transformers.PreTrainedModel
        stock = vars(owner)["from_pretrained"]

        def checked(own: type, *arguments: Any, **named: Any) -> Any:
            named |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
            return self.require_whole(*stock.__func__(own, *arguments, **named))

        owner.from_pretrained = classmethod(checked)
        try:
            return self.load(kind, **options)
        finally:
            owner.from_pretrained = stock

    def require_whole(self, model: Any, report: dict[str, Any]) -> Any:
        """Refuses a model with missing weights, which the loaders would fill with random values."""
        missing, extra = (sorted(report[key]) for key in ("missing_keys", "unexpected_keys"))
        if misshapen := sorted(mismatch[0] for mismatch in report["mismatched_keys"]):
            raise SkerryError(
                f"The weights of {self.name} do not fit its config: {misshapen[0]} has another "
                "shape."
            )
        layers = dict(model.named_modules())
        for name in extra:
            if _SCALE.search(name) and name.rpartition(".")[0] in layers:
                raise SkerryError(
                    f"{self.name} is quantized in a form that transformers does not read: it "
                    f"would leave out the scale {name}. Name the unquantized model."
                )
        instead = f" It has {extra[0]} instead: save it under the plain names." if extra else ""
        if missing:
            problem = f"{self.name} lacks {len(missing)} of its weights, such as {missing[0]}."
            if not self.allows_missing_weights:
                raise SkerryError(f"{problem} They would be random.{instead}")
            log.warning("%s They are random.", problem)
        return model

    def stock_tokenizer(self) -> Any:
        return self.load(transformers.AutoTokenizer)

    def tokenizer(self) -> Any:
        tokenizer, added = self.stock_tokenizer(), self.vocabulary
        known = tokenizer.get_vocab() if added.markers or added.words else {}
        for tokens, special in ((added.markers, True), (added.words, False)):
            new = [token for token in tokens if token not in known]
            made = [
                transformers.AddedToken(token, special=special, normalized=False) for token in new
            ]
            tokenizer.add_tokens(made, special_tokens=special)
        for role, token in self.special_tokens.items():
            setattr(tokenizer, role, token)
        return tokenizer

    def processor(self) -> Any:
        """What turns a text and its pictures into the model's inputs."""
        try:
            processor = self.load(transformers.AutoProcessor)
        except SkerryError as error:
            advice = "Some processors need `pip install torchvision num2words`."
            raise type(error)(f"{error} {advice}") from None
        if not getattr(processor, "image_token", None):
            raise SkerryError(f"{self.name} has no processor for pictures.")
        return processor

    def has_file(self, name: str) -> bool:
        options = {"revision": self.revision, "local_files_only": self.is_prefetched}
        with contextlib.suppress(OSError):
            return bool(transformers.utils.cached_file(self.name, name, **options))
        return False

    def config(self) -> Any:
        config = self.load(transformers.AutoConfig)
        config = self._overridden(config) if self.overrides else config
        # transformers would download and run a kernel that a config names by its Hub id.
        for part in (config, config.get_text_config()):
            if "/" in str(part._attn_implementation) and not self.trust_remote_code:
                raise _needs_trust(self.name)
        return config

    def _overridden(self, config: Any) -> Any:
        """The config with the overrides.

        A key that only the language model's config has goes there.
        """
        values, text = config.to_dict(), config.get_text_config()
        inner = next((values[key] for key in values if getattr(config, key, None) is text), values)
        for key, value in self.overrides.items():
            if key in ("rope_theta", "rope_scaling") and inner.get("rope_parameters"):
                rope = inner["rope_parameters"]
                new = dict(value) if isinstance(value, dict) else {key: value}
                new |= {"rope_type": new.pop("type")} if "type" in new else {}
                # Gemma 3 has one set for each kind of layer.
                rope.get("full_attention", rope).update(new)
            elif key in values or key in inner:
                (values if key in values else inner)[key] = value
            else:
                near = "".join(
                    f" Did you mean {name}?" for name in get_close_matches(key, inner, 1)
                )
                raise SkerryError(f"model.config: the config of {self.name} has no {key}.{near}")
        try:
            return type(config).from_dict(values)
        except Exception as error:  # Each config checks its values in its own way.
            raise SkerryError(f"model.config: {' '.join(str(error).split())[:300]}") from None

    def folder(self, weights: bool) -> Path:
        """The folder with the model's files. A Hub model is downloaded first."""
        if self.revision is None:
            return Path(self.name)
        folder = self._download(
            [pattern for pattern in MODEL_FILES if weights or pattern != "*.safetensors"]
        )
        if weights and not any(folder.glob("*.safetensors")):
            self._download(["pytorch_model*.bin"])
        return folder

    def _download(
        self, patterns: list[str], ignored: Sequence[str] = ("*/*", "consolidated*")
    ) -> Path:
        with loading(self.name), progress.doing(f"Downloading {self.name}"):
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


def _not_found(name: str, error: Exception) -> SkerryError:
    cause, errors = error.__cause__ or error, huggingface_hub.errors
    if isinstance(cause, errors.GatedRepoError):
        return SkerryError(f"{name} is gated. Ask for access on its Hub page, and set HF_TOKEN.")
    if isinstance(cause, errors.RepositoryNotFoundError):
        on_hub = "the Hub shows no such model. A private one needs HF_TOKEN."
    elif isinstance(cause, errors.LocalEntryNotFoundError):
        on_hub = "the Hub is out of reach."
    else:
        on_hub = f"it does not load from the Hub: {first_line(error)}"
    return kind_of(error)(f"Cannot load the model {name}: there is no such folder, and {on_hub}")


def _needs_trust(name: str) -> SkerryError:
    return SkerryError(
        f"The model {name} runs its own code. To allow that, pass --trust-remote-code."
    )


@contextlib.contextmanager
def loading(name: str) -> Iterator[None]:
    """Loads with no kernel from the Hub, and puts the loaders' errors in plain words."""
    try:
        with hub_kernels.by_default(False):
            yield
    except (OSError, ValueError, ImportError, safetensors.SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise _needs_trust(name) from None
        for path in (path for pattern in MODEL_FILES for path in Path(name).rglob(pattern)):
            with path.open("rb") as file:
                if file.read(len(LFS_POINTER)) == LFS_POINTER:
                    raise lfs_refusal(path) from None
        raise kind_of(error)(f"Cannot load the model {name}: {first_line(error)}") from None
