"""Loads a diffusers pipeline by its parts: denoiser, autoencoder, text encoders, scheduler."""

import functools
import inspect
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from torch import nn

from skerry.common.config.recipe import Recipe
from skerry.common.config.recipe_sections import ALL_LINEAR, Data
from skerry.common.errors import SkerryError, first_line
from skerry.learner.artifacts.base import Base, loading
from skerry.learner.data.images import Buckets
from skerry.learner.device import spill

_PARTS = "vae", "scheduler", "text_encoder", "tokenizer"
_UNUSED = "safety_checker", "feature_extractor", "image_encoder", "watermarker"
_ATTENTION = (
    "to_q",
    "to_k",
    "to_v",
    "to_out.0",
    "to_add_out",
    *(f"add_{letter}_proj" for letter in "qkv"),
)
_CONFIG_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]


class PipelineBase(Base):
    MARKER = "model_index.json"

    def folder(self, weights: bool) -> Path:
        """Downloads the pipeline's parts, without a repository's single-file copies and
        variants."""
        if self.revision is None:
            return Path(self.name)
        variants = [f"*.{variant}[.-]*" for variant in ("fp16", "bf16", "non_ema")]
        patterns = [*_CONFIG_FILES, "*/*.safetensors"] if weights else _CONFIG_FILES
        return self._download(patterns, variants)


class Pipeline:
    def __init__(self, base: PipelineBase) -> None:
        diffusers.utils.logging.disable_progress_bar()
        diffusers.utils.logging.set_verbosity_error()
        self.base, self._configs = base, base.folder(weights=False)
        with loading(base.name):
            index = json.loads((self._configs / PipelineBase.MARKER).read_bytes())
        listed = {
            name: entry
            for name, entry in index.items()
            if isinstance(entry, list) and name[0] != "_"
        }
        self.parts: dict[str, list[str]] = {
            name: entry for name, entry in listed.items() if all(entry)
        }
        self.kind: Any = getattr(diffusers, str(index.get("_class_name")), None)
        if self.kind is None:
            raise self.refusal("pipeline", f"diffusers has no class {index.get('_class_name')}")
        self.denoiser_name = "unet" if "unet" in self.parts else "transformer"
        self._absent = dict.fromkeys(
            name for name in listed if name in _UNUSED or name not in self.parts
        )
        for name in (self.denoiser_name, "vae", "scheduler"):
            if name not in self.parts:
                raise self.refusal(name, "there is none")
        for name, (library, _) in self.parts.items():
            if name not in (self.denoiser_name, *_UNUSED) and not name.startswith(_PARTS):
                raise self.refusal(name, "only a denoiser, a vae and text encoders are driven")
            # diffusers would import whichever library the index names.
            is_stock = library in ("diffusers", "transformers") or hasattr(
                diffusers.pipelines, library
            )
            if not is_stock and not base.trust_remote_code:
                raise self.refusal(
                    name, f"it runs code from {library}, without --trust-remote-code"
                )

    def refusal(self, component: str, problem: str) -> SkerryError:
        kind = f" ({self.parts[component][1]})" if component in self.parts else ""
        return SkerryError(
            f"Skerry cannot train {self.base.name} because of its {component}{kind}: {problem}. "
            "A task_class of your own can."
        )

    def _class(self, name: str) -> Any:
        if (found := getattr(diffusers, self.parts[name][1], None)) is None:
            raise self.refusal(name, "this version of diffusers does not have it")
        return found

    def from_config(self, name: str) -> Any:
        """Builds a part with random weights, or with none under `torch.device("meta")`."""
        with loading(self.base.name):
            return self._class(name).from_config(
                self._class(name).load_config(self._configs / name)
            )

    def _skeleton(self, name: str) -> Any:
        with torch.device("meta"):
            return self.from_config(name)

    def denoiser(self, recipe: Recipe, dtype: torch.dtype, folder: Path | None = None) -> Any:
        """Loads the denoiser with no adapter. `folder` holds an exported pipeline."""
        assert recipe.model is not None
        if recipe.model.init == "random" and folder is None:
            torch.manual_seed(recipe.train.seed)
            return self.from_config(self.denoiser_name)
        path = (folder or self.base.folder(weights=True)) / self.denoiser_name
        with spill.loaded_weights(writable=True):
            return self._whole(self._class(self.denoiser_name), path, dtype=dtype)

    def _whole(self, kind: Any, path: Path, **options: Any) -> Any:
        with loading(self.base.name):
            found = kind.from_pretrained(
                path, use_safetensors=True, output_loading_info=True, **options
            )
        return self.base.require_whole(*found)

    def load(self, dtype: torch.dtype, folder: Path | None = None, **parts: Any) -> Any:
        """Loads the pipeline with the stock loader. `parts` replace those on disk."""
        with loading(self.base.name), spill.loaded_weights(writable=False):
            loaded = self.kind.from_pretrained(
                folder or self.base.folder(weights=True),
                dtype=dtype,
                use_safetensors=True,
                **self._absent | parts,
            )
        loaded.set_progress_bar_config(disable=True)
        return loaded

    def encoders(self, dtype: torch.dtype) -> Any:
        """Loads the pipeline with an empty denoiser, and the autoencoder in float32."""
        folder = self.base.folder(weights=True)
        parts = {self.denoiser_name: self._skeleton(self.denoiser_name)}
        parts["vae"] = self._whole(self._class("vae"), folder / "vae")
        for name, (library, kind) in self.parts.items():
            if name.startswith("text_encoder") and library == "transformers":
                with spill.loaded_weights(writable=False):
                    parts[name] = self._whole(
                        getattr(transformers, kind), folder / name, dtype=dtype
                    )
        return self.load(dtype, **parts)

    def caption_limits(self) -> Iterator[tuple[str, Any, int]]:
        """Each tokenizer, with its name and the tokens of a caption that its encoder is given."""
        call = inspect.signature(self.kind.__call__).parameters
        given: Any = getattr(call.get("max_sequence_length"), "default", None)
        for name, (_, kind) in self.parts.items():
            if name.startswith("tokenizer") and hasattr(transformers, kind):
                with loading(self.base.name):
                    tokenizer = getattr(transformers, kind).from_pretrained(self._configs / name)
                is_given = isinstance(given, int) and "CLIP" not in kind
                yield name, tokenizer, given if is_given else tokenizer.model_max_length

    @functools.cached_property
    def outline(self) -> Any:
        """A pipeline with no weights, for its scheduler and its sizes."""
        parts = {name: self._skeleton(name) for name in (self.denoiser_name, "vae")}
        parameters = list(inspect.signature(self.kind.__init__).parameters.values())[1:]
        needed = dict.fromkeys(
            parameter.name for parameter in parameters if parameter.default is parameter.empty
        )
        try:
            return self.kind(**needed | parts | {"scheduler": self.from_config("scheduler")})
        except (AttributeError, TypeError, ValueError) as error:
            raise self.refusal("pipeline", f"it cannot be built: {first_line(error)}") from None

    @property
    def scale(self) -> int:
        """Pixels along one side of a latent value."""
        names = "vae_scale_factor_spatial", "vae_spatial_compression_ratio", "vae_scale_factor"
        return int(next(filter(None, (getattr(self.outline, name, 0) for name in names)), 8))

    def buckets(self, data: Data) -> Buckets:
        outline, call = self.outline, inspect.signature(self.kind.__call__).parameters
        config = getattr(outline, self.denoiser_name).config
        patch = config.get("patch_size") or 1
        halvings = len(config.get("block_out_channels") or [0]) - 1
        granule = self.scale * max(2, 2**halvings, patch if isinstance(patch, int) else patch[-1])
        granule = math.lcm(granule, 8)  # Pipelines ask for this, whatever their autoencoder.
        sides = [getattr(call.get(name), "default", None) for name in ("height", "width")]
        side = getattr(outline, "default_sample_size", None) or config.get("sample_size")
        if data.resolution != "auto":
            resolution = data.resolution
        elif isinstance(sides[0], int) and isinstance(sides[1], int):
            resolution = math.isqrt(sides[0] * sides[1])
        else:
            resolution = side * self.scale if isinstance(side, int) else 512
        if "num_frames" not in call:
            return Buckets(resolution, granule)
        names = "vae_scale_factor_temporal", "vae_temporal_compression_ratio"
        stride = next(filter(None, (getattr(outline, name, 0) for name in names)), 1)
        return Buckets(resolution, granule, data.frames, stride)

    def tune(self, denoiser: Any, recipe: Recipe) -> Any:
        """Leave trainable what the recipe trains."""
        import peft

        tuning = recipe.tuning
        denoiser.requires_grad_(tuning.method == "full")
        if tuning.method == "full":
            return denoiser
        if not hasattr(self.kind, "load_lora_weights") or not hasattr(denoiser, "add_adapter"):
            raise SkerryError(f"{self.kind.__name__} loads no LoRA. Set tuning.method: full.")
        layers = (nn.Linear, nn.Conv2d, nn.Conv3d)
        names = [
            f".{name}" for name, module in denoiser.named_modules() if isinstance(module, layers)
        ]
        wanted = [target for target in tuning.targets or _ATTENTION if target != ALL_LINEAR]
        if ALL_LINEAR in (tuning.targets or ()):
            wanted += [
                name for name, module in denoiser.named_modules() if isinstance(module, nn.Linear)
            ]
        targets = [
            target for target in wanted if any(name.endswith(f".{target}") for name in names)
        ]
        if not targets or (tuning.targets and len(targets) < len(wanted)):
            missing = ", ".join(target for target in wanted if target not in targets)
            raise SkerryError(f"tuning.targets: the {self.denoiser_name} has no layer {missing}.")
        torch.manual_seed(recipe.train.seed)
        alpha = tuning.alpha or 2 * tuning.rank
        denoiser.add_adapter(
            peft.LoraConfig(
                r=tuning.rank, lora_alpha=alpha, lora_dropout=tuning.dropout, target_modules=targets
            )
        )
        return denoiser
