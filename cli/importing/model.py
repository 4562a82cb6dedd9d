"""Translates the keys of the model and its adapter."""

import re
from collections.abc import Callable
from typing import Any

from skerry.common.config.recipe_sections import ALL_LINEAR
from .translation import Keys, Translation

_PEFT_RANK = _PEFT_ALPHA = 8
_LANGUAGE_PARTS = r"\^?(model\.language_model|lm_head)\.?\.\*"


def translate(keys: Keys, into: Translation, located: Callable[[str], str]) -> None:
    if (name := keys.take(str, "base_model")) is None:
        keys.refuse("base_model", "it is missing, so this is no recipe for axolotl")
    into.set("model.name", name and located(name))
    into.set("model.revision", keys.take(str, "revision_of_model", "model_revision"))
    if keys.take(bool, "reinit_weights"):
        into.set("model.init", "random")
    if keys.take(bool, "trust_remote_code"):
        into.remark("model", "trust_remote_code is the flag --trust-remote-code of each command.")
    kind = keys.take(str, "model_type", "type_of_model")
    if kind and not re.search("CausalLM|LMHead|ConditionalGeneration|ImageTextToText", kind):
        keys.refuse("model_type", f"Skerry trains no {kind}. A script can, with task: custom")
    _precision(keys, into)
    _tokens(keys, into)
    config = keys.take(dict[str, Any], "overrides_of_model_config", "model_config") or {}
    if config.pop("output_router_logits", False):
        into.remark("model", "Skerry adds no loss that balances the experts, as axolotl would.")
    into.set("model.config", config, {})
    if keys.left.get("attn_implementation") == "eager" or keys.left.get("eager_attention"):
        keys.take(object, "attn_implementation", "eager_attention")
        into.set("model.attn_implementation", "eager")
    _adapter(keys, into, located)
    _parts_for_pictures(keys, into)


def _precision(keys: Keys, into: Translation) -> None:
    bf16, fp16 = keys.take(object, "bf16", "bfloat16"), keys.take(bool, "fp16", "float16")
    if fp16 and bf16 is not True:
        into.set("model.dtype", "float16")
    elif keys.take(bool, "float32") or (bf16 is False and not fp16):
        into.set("model.dtype", "float32")
    if keys.take(str, "model_quantization_config"):
        keys.take(dict[str, Any], "model_quantization_config_kwargs")
        into.remark("model", "Skerry dequantizes a checkpoint in MXFP4 or FP8 as it loads it.")


def _tokens(keys: Keys, into: Translation) -> None:
    special = keys.take(dict[str, Any], "special_tokens") or {}
    added = [*keys.take_list("tokens"), *(special.pop("additional_special_tokens", None) or ())]
    into.set("model.special_tokens", {role: token for role, token in special.items() if token}, {})
    into.set("model.add_tokens", added, [])
    if keys.take(bool, "tokenizer_use_mistral_common"):
        into.remark("model", "The model's Jinja template takes the place of mistral-common.")
    if keys.take(bool, "tokenizer_legacy"):
        into.remark("model", "The tokenizer keeps its own `legacy` setting.")


def _adapter(keys: Keys, into: Translation, located: Callable[[str], str]) -> None:
    adapter, is_4_bit = keys.take(str, "adapter"), keys.take(bool, "load_in_4bit")
    if adapter not in (None, "lora", "qlora"):
        keys.refuse("adapter", f"Skerry has lora and qlora, and no {adapter}")
    if adapter is None:
        into.set("tuning.method", "full")
        for name in [name for name in keys.left if name.startswith(("lora_", "load_in_"))]:
            keys.has_no_effect(name)
        return
    into.set("tuning.method", "qlora" if is_4_bit else "lora", "lora")
    if keys.take(bool, "load_in_8bit"):
        into.remark("tuning", "The base model stays in 16 bits, not 8. method: qlora takes 4.")
    if keys.take(bool, "quantize_moe_experts"):
        into.remark("tuning", "Fused experts stay in 16 bits, so they take more memory.")
    if keys.take(dict[str, Any], "bnb_config_kwargs"):
        into.remark("tuning", "The 4-bit base is NF4 with double quantization, whatever was set.")
    if "eos_token" in into.recipe.get("model.special_tokens", ()):
        into.remark(
            "model.special_tokens",
            "If the base model does not stop at this EOS, each answer ends with its own stop too. "
            "Stock peft stops only there.",
        )
    earlier = keys.take(str, "lora_model_dir")
    into.set("model.adapter", earlier and located(earlier))
    into.set("tuning.rank", keys.take(int, "lora_r") or _PEFT_RANK)
    into.set("tuning.alpha", keys.take(float, "lora_alpha") or _PEFT_ALPHA)
    into.set("tuning.dropout", keys.take(float, "lora_dropout"), 0)
    targets = [*keys.take_list("lora_target_modules"), *keys.take_list("lora_target_parameters")]
    if keys.take(bool, "lora_target_linear"):
        ends = [name for name in targets if re.search("embed|lm_head|expert", name)]
        targets = [ALL_LINEAR, *ends]
    elif not (targets or earlier):
        keys.refuse("lora_target_modules", "name the modules, or set lora_target_linear: true")
    into.set("tuning.targets", targets, [])
    into.set("tuning.modules_to_save", keys.take_list("lora_modules_to_save"), [])
    into.set("tuning.dora", keys.take(bool, "peft_use_dora"), False)
    into.set("tuning.rslora", keys.take(bool, "peft_use_rslora"), False)


def _parts_for_pictures(keys: Keys, into: Translation) -> None:
    """axolotl trains the vision tower too, unless a pattern or a switch keeps to the language."""
    has_pictures = keys.take(str, "processor_type") is not None
    keys.take(bool, "skip_prepare_dataset")
    is_frozen = keys.take(bool, "freeze_mm_modules")
    unfrozen = keys.left.get("unfrozen_parameters")
    is_a_list = isinstance(unfrozen, list) and unfrozen
    if is_a_list and all(re.fullmatch(_LANGUAGE_PARTS, str(name)) for name in unfrozen or ()):
        is_frozen = bool(keys.take_list("unfrozen_parameters"))
    targets = into.recipe.get("tuning.targets", [ALL_LINEAR])
    if has_pictures and not is_frozen and ALL_LINEAR in targets:
        into.set("tuning.also", ["projector", "vision"])
    elif has_pictures and not is_frozen and all(re.fullmatch(r"\w+", name) for name in targets):
        into.remark(
            "tuning", "Only the language model is adapted. `also: [vision]` adds the tower."
        )
