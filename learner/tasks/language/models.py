"""Builds the language model that a recipe names, with its adapter or trainable weights."""

import math
import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
import transformers
from torch import nn

from skerry.common.config.recipe import Recipe
from skerry.common.config.recipe_sections import ALL_LINEAR, Tuning
from skerry.common.errors import SkerryError, first_line
from skerry.learner.artifacts import quantization
from skerry.learner.artifacts.base import Base, loading
from skerry.learner.device import spill
from . import adapter, vocabulary

_PLAIN_NAME = re.compile(r"[\w.-]+")
_PARTS = {
    "projector": r"projector|connector|merger|aligner|embed_vision",
    "vision": r"vis(ion|ual)",
}


def model_class(config: Any) -> Any:
    """The class to load. A multimodal checkpoint loads whole, so that it also exports whole."""
    if config.get_text_config() is not config:
        for name in config.architectures or ():
            if hasattr(transformers, name):
                return getattr(transformers, name)
    return transformers.AutoModelForCausalLM


def language_model(model: Any) -> Any:
    """The module that turns token ids into logits, with any adapter's layers inside it."""
    model = model.get_base_model() if hasattr(model, "peft_config") else model
    return getattr(model, "thinker", model)


def layers(model: Any) -> list[nn.Module]:
    """The language model's repeated blocks."""
    lists = [module for module in _text_part(model).modules() if isinstance(module, nn.ModuleList)]
    return list(
        max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters()), default=())
    )


def _text_part(model: Any) -> nn.Module:
    is_multimodal = model.config.get_text_config() is not model.config
    part: nn.Module = (
        language_model(model).get_decoder() if is_multimodal else language_model(model)
    )
    return part


def takes_pictures(config: Any) -> bool:
    return getattr(getattr(config, "thinker_config", config), "vision_config", None) is not None


def _parts_for_pictures(model: Any, wanted: Sequence[str]) -> dict[str, list[nn.Module]]:
    """The modules of the projector and of the vision tower. Qwen's tower holds its projector."""
    root, text = language_model(model), set(_text_part(model).modules())
    if wanted and not takes_pictures(root.config):
        raise SkerryError("tuning.also needs a model for pictures.")
    others = {name: module for name, module in root.named_modules() if module not in text}
    parts: dict[str, list[nn.Module]] = {part: [] for part in wanted}
    for name, module in others.items():
        part = next((part for part, pattern in _PARTS.items() if re.search(pattern, name)), None)
        if part in parts and "audio" not in name:
            parts[part].append(module)
    if lacking := [part for part, modules in parts.items() if not modules]:
        raise SkerryError(f"tuning.also: Skerry finds no {lacking[0]} in this model.")
    return parts


def short_rope_length(config: Any) -> float:
    """The longest row that gets longrope's short factors. Infinite for any other rope."""
    rope = getattr(config, "rope_parameters", None) or {}
    for own in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if own.get("rope_type") == "longrope":
            return int(own["original_max_position_embeddings"])
    return math.inf


def set_checkpointing(model: Any, on: bool) -> None:
    # transformers 5.23 renamed both methods.
    name = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
    if on:
        getattr(model, f"{name}_checkpointing_enable")({"use_reentrant": False})
    else:
        getattr(model, f"{name}_checkpointing_disable")()
    # Only reentrant checkpointing needs the hook that makes frozen embeddings require a gradient.
    model.disable_input_require_grads()


def portable(recipe: Recipe) -> Recipe:
    """The recipe with the default attention kernel, since its own may need a GPU."""
    assert recipe.model is not None
    model = recipe.model.model_copy(update={"attn_implementation": "auto"})
    return recipe.model_copy(update={"model": model})


def _options(recipe: Recipe, config: Any) -> dict[str, Any]:
    assert recipe.model is not None
    if (chosen := recipe.model.attn_implementation) != "auto":
        return {"attn_implementation": chosen}
    # A config may ask for flash-attn. Without that package, transformers would go to the Hub.
    asked = (str(part._attn_implementation) for part in (config, config.get_text_config()))
    wants_package = any(name.startswith("flash_attention") for name in asked)
    return {"attn_implementation": None} if wants_package else {}


def from_config(recipe: Recipe, base: Base) -> Any:
    """Builds the model with random weights, or with none under `torch.device("meta")`."""
    config = base.config()
    config.get_text_config().vocab_size = vocabulary.needed_rows(base)
    torch.manual_seed(recipe.train.seed)
    options = {"dtype": torch.float32} | _options(recipe, config)
    with loading(base.name):
        if (kind := model_class(config)) is transformers.AutoModelForCausalLM:
            return kind.from_config(config, trust_remote_code=base.trust_remote_code, **options)
        return kind._from_config(config, **options)


def load_stock(recipe: Recipe, base: Base, dtype: torch.dtype | str, **options: Any) -> Any:
    config = base.config()
    if is_dequantized(base):
        options |= quantization.dequantizing_options(config)
    elif base.overrides:
        options.setdefault("config", config)
    return base.model(model_class(config), dtype=dtype, **_options(recipe, config), **options)


def load(recipe: Recipe, base: Base, dtype: torch.dtype | str, **options: Any) -> Any:
    """The base model with the run's tokens, before any adapter."""
    assert recipe.model is not None
    if recipe.model.init == "random":
        return from_config(recipe, base)
    model = load_stock(recipe, base, dtype, **options)
    vocabulary.grow(language_model(model), base)
    return model


def is_stored_quantized(base: Base) -> bool:
    return quantization.stored_method(base.config()) == "bitsandbytes"


def is_dequantized(base: Base) -> bool:
    return quantization.stored_method(base.config()) in quantization.DEQUANTIZED


def load_4_bit(recipe: Recipe, base: Base, dtype: torch.dtype, device: torch.device) -> Any:
    if is_dequantized(base):
        with spill.loaded_weights(writable=False):
            model = load(recipe, base, dtype)
        inside = {module for layer in layers(model) for module in layer.modules()}
        linear = [
            name
            for name, module in model.named_modules()
            if module in inside and type(module) is nn.Linear
        ]
        quantization.quantize(model, linear, dtype, device)
        return model
    if is_stored_quantized(base):
        options = quantization.stored_options(base.config(), dtype, device)
    else:
        options = quantization.loader_options(dtype, device)
    model = load(recipe, base, dtype, **options)
    quantization.keep_differentiable(model)
    return model


def tune(model: Any, recipe: Recipe, base: Base) -> Any:
    """Leave trainable what the recipe trains."""
    if recipe.tuning.method != "full":
        torch.manual_seed(recipe.train.seed)
        return (
            adapter.load(model, base) if base.adapter else _with_adapter(model, recipe.tuning, base)
        )
    model.requires_grad_(False)
    trained = [
        *_text_part(model).modules(),
        *language_model(model).get_output_embeddings().modules(),
    ]
    for modules in _parts_for_pictures(model, recipe.tuning.also).values():
        trained += modules
    for module in trained:
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad = parameter.is_floating_point()
    return model


def _with_adapter(model: Any, tuning: Tuning, base: Base) -> Any:
    import peft

    parts = _parts_for_pictures(model, tuning.also)
    modules, experts = _targets(model, tuning, parts)
    saved = list(tuning.modules_to_save)
    if (projector := parts.get("projector")) and not any(map(_is_linear, projector)):
        # Gemma's is a bare matrix, which takes no adapter.
        saved += [name for name, module in model.named_modules() if module is projector[0]]
    is_gpt2_style = any(type(module).__name__ == "Conv1D" for module in model.modules())
    config = peft.LoraConfig(
        task_type="CAUSAL_LM" if language_model(model) is model else None,
        r=tuning.rank,
        lora_alpha=tuning.alpha or 2 * tuning.rank,
        lora_dropout=tuning.dropout,
        use_dora=tuning.dora,
        use_rslora=tuning.rslora,
        target_modules=modules,
        target_parameters=experts or None,
        modules_to_save=saved or None,
        fan_in_fan_out=is_gpt2_style,
        trainable_token_indices=_token_rows(model, tuning, vocabulary.adapter_ids(base)) or None,
    )
    for name in tuning.modules_to_save:
        if not any(_is_named(full, name) for full, _ in model.named_modules()):
            raise SkerryError(f"tuning.modules_to_save: {base.name} has no module {name}.")
    try:
        return peft.get_peft_model(model, config, revision=base.revision)
    except ValueError as error:
        raise SkerryError(f"tuning does not fit {base.name}: {first_line(error)}") from None


def _token_rows(model: Any, tuning: Tuning, ids: list[int]) -> dict[str, list[int]]:
    """The rows to train in the embedding and the head, where the adapter leaves those frozen."""
    root, names = language_model(model), {module: name for name, module in model.named_modules()}
    ends = root.get_input_embeddings(), root.get_output_embeddings()
    trained = (*tuning.modules_to_save, *(tuning.targets or ()))
    frozen = [end for end in ends if not any(_is_named(names[end], name) for name in trained)]
    if getattr(model.config, "tie_word_embeddings", False) and ends[0] in frozen:
        frozen = frozen[:-1]  # peft ties the head's rows to the embedding's.
    return {names[end]: ids for end in frozen if ids}


def _is_named(full_name: str, name: str) -> bool:
    return f".{full_name}".endswith(f".{name}")


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def _named_targets(model: Any, target: str, candidates: Collection[str]) -> list[str]:
    """A plain name is the end of a candidate's. A regular expression may match in all the model."""
    if _PLAIN_NAME.fullmatch(target):
        found = [name for name in candidates if _is_named(name, target)]
    else:
        try:
            found = [name for name, _ in model.named_modules() if re.fullmatch(target, name)]
        except re.error as error:
            raise SkerryError(f"tuning.targets: {target} is no pattern: {error}.") from None
    if not found:
        raise SkerryError(f"tuning.targets: the language model has no module {target}.")
    return found


def _targets(
    model: Any, tuning: Tuning, parts: dict[str, list[nn.Module]]
) -> tuple[list[str] | str, list[str]]:
    """The modules to adapt, as peft takes them, and the experts' fused weights."""
    projector = set(parts.get("projector", ()))
    inside = {*_text_part(model).modules(), *parts.get("vision", ()), *projector}
    candidates = {name: module for name, module in model.named_modules() if module in inside}
    fused = [
        f"{name}.{own}"
        for name, candidate in candidates.items()
        for own, parameter in candidate.named_parameters(recurse=False)
        if parameter.ndim == 3 and "expert" in name
    ]
    chosen = [name for name, own in candidates.items() if own in projector and _is_linear(own)]
    for target in tuning.targets or [ALL_LINEAR]:
        if target != ALL_LINEAR:
            chosen += _named_targets(model, target, [*candidates, *fused])
            continue
        head = language_model(model).get_output_embeddings()
        chosen += fused + [
            name
            for name, candidate in candidates.items()
            if _is_linear(candidate)
            and candidate is not head
            and not re.search(r"\.(gate|router|shared_expert_gate)(\.|$)", name)
            and not any(_is_named(name, saved) for saved in tuning.modules_to_save)
        ]
    experts = [name for name in fused if name in chosen]
    modules = set(chosen).difference(experts)
    short = sorted({name.rpartition(".")[2] for name in modules})
    matched = {name for name, _ in model.named_modules() if name.rpartition(".")[2] in short}
    if matched == modules:  # Short names are what serving engines expect.
        return short, experts
    pattern = "|".join(sorted({re.sub(r"\d+(?=\\\.)", r"\\d+", re.escape(own)) for own in modules}))
    matched = {name for name, _ in model.named_modules() if re.fullmatch(pattern, name)}
    if matched != modules and not all(map(_PLAIN_NAME.fullmatch, tuning.targets or ())):
        pattern = "|".join(map(re.escape, sorted(modules)))  # Only some of the layers are meant.
    return pattern, experts
