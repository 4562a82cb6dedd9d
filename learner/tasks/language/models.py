"""Builds the language model that a recipe names, with its adapter or trainable weights."""

import math
import re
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
    for part in (_text_part(model), language_model(model).get_output_embeddings()):
        for parameter in part.parameters():
            parameter.requires_grad = parameter.is_floating_point()
    return model


def _with_adapter(model: Any, tuning: Tuning, base: Base) -> Any:
    import peft

    modules, experts = _targets(model, tuning)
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
        modules_to_save=list(tuning.modules_to_save) or None,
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


def _targets(model: Any, tuning: Tuning) -> tuple[list[str] | str, list[str]]:
    """The modules to adapt, as peft takes them, and the experts' fused weights."""
    inside = set(_text_part(model).modules())
    candidates = {name: module for name, module in model.named_modules() if module in inside}
    experts = []
    named = [name for name in tuning.targets or () if name != ALL_LINEAR]
    for name in named:
        if not any(_is_named(full, name) for full in candidates):
            raise SkerryError(f"tuning.targets: the language model has no module {name}.")
    chosen = [full for full in candidates if any(_is_named(full, name) for name in named)]
    if ALL_LINEAR in (tuning.targets or [ALL_LINEAR]):
        head = language_model(model).get_output_embeddings()
        chosen += [
            name
            for name, candidate in candidates.items()
            if (isinstance(candidate, nn.Linear) or type(candidate).__name__ == "Conv1D")
            and candidate is not head
            and not re.search(r"\.(gate|router|shared_expert_gate)(\.|$)", name)
            and not any(_is_named(name, saved) for saved in tuning.modules_to_save)
        ]
        experts = [
            f"{name}.{own}"
            for name, candidate in candidates.items()
            for own, parameter in candidate.named_parameters(recurse=False)
            if parameter.ndim == 3 and "expert" in name
        ]
    short = sorted({name.rpartition(".")[2] for name in chosen})
    matched = [name for name, _ in model.named_modules() if name.rpartition(".")[2] in short]
    # Short names are what serving engines expect. A pattern is needed where they match too much.
    patterns = sorted({re.sub(r"\d+(?=\\\.)", r"\\d+", re.escape(name)) for name in chosen})
    return short if set(matched) == set(chosen) else "|".join(patterns), experts
