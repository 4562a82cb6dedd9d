"""Turns a recipe into TRL's `GRPOConfig`, and refuses the settings that a fleet cannot take."""

import dataclasses
import difflib
import sys
from typing import Any

import torch
import transformers
from pydantic import TypeAdapter, ValidationError
from trl import GRPOConfig

from skerry.common.config.cache import cache_folder
from skerry.common.config.recipe import Recipe
from skerry.common.errors import SkerryError, first_line

_BATCH = "train.total_batch_size counts the prompts of a step"
_CASTS = "it casts the weights to 16 bits in place, which rounds merges away. Take use_vllm"
_REFUSED = {
    "num_generations": "set grpo.generations",
    "max_completion_length": "set grpo.max_new_tokens",
    "learning_rate": "set train.lr",
    "reward_weights": "give each entry of rewards a weight",
    "per_device_train_batch_size": "set train.micro_batch_size",
    "model_init_kwargs": "the section model says how it is loaded",
    "trust_remote_code": "pass --trust-remote-code",
    "shuffle_dataset": "the fleet deals the prompts",
    "num_generations_eval": "a held-out prompt gets one answer, the likeliest",
    "sync_ref_model": "each learner would get another reference",
    **dict.fromkeys(["generation_batch_size", "steps_per_generation"], _BATCH),
    "gradient_accumulation_steps": _BATCH,
    **dict.fromkeys(["use_transformers_continuous_batching", "use_transformers_paged"], _CASTS),
}
_OTHER_DEFAULTS = {
    # TRL's own mode drops a whole completion when vLLM's probabilities drift from the trainer's.
    "vllm_importance_sampling_mode": "token_truncate",
    "pad_to_multiple_of": None,  # It serves cuDNN's attention, which is off.
}


def _require_known(options: dict[str, Any]) -> None:
    def names(kind: Any) -> set[str]:
        return {field.name for field in dataclasses.fields(kind)}

    of_any_trainer = names(transformers.TrainingArguments)
    known = names(GRPOConfig) - of_any_trainer
    for key in options:
        if key in _REFUSED:
            raise SkerryError(f"grpo.{key} cannot be set: {_REFUSED[key]}.")
        if key in of_any_trainer:
            raise SkerryError(f"grpo.{key} cannot be set: the section train says how it trains.")
        if key not in known:
            near = difflib.get_close_matches(key, [*known, "generations", "max_new_tokens"], 1)
            hint = f" Did you mean grpo.{near[0]}?" if near else ""
            raise SkerryError(f"grpo.{key} is not a setting of TRL's GRPOConfig.{hint}")


def _typed(options: dict[str, Any]) -> dict[str, Any]:
    """Checks each value against its setting's type. YAML reads 1e-3 as text."""
    hints: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(GRPOConfig)}
    typed = {}
    for key, value in options.items():
        try:
            typed[key] = TypeAdapter(hints[key]).validate_python(value)
        except ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise SkerryError(f"grpo.{key} cannot be {value!r}: {problem.lower()}.") from None
    return typed


def config(recipe: Recipe, device: torch.device, dtype: torch.dtype) -> Any:
    """Each step sets the batch anew."""
    grpo = recipe.grpo
    _require_known(grpo.options)
    # The probe decides on that. transformers 5.23 renamed the setting.
    is_renamed = hasattr(GRPOConfig, "activation_checkpointing")
    checkpointing = f"{'activation' if is_renamed else 'gradient'}_checkpointing"
    try:
        found = GRPOConfig(
            output_dir=str(cache_folder() / "trl"),
            num_generations=grpo.generations,
            max_completion_length=grpo.max_new_tokens,
            reward_weights=[reward.weight for reward in recipe.rewards],
            per_device_train_batch_size=grpo.generations,
            # vLLM is sized by this, so it is the most that a learner can be dealt alone.
            steps_per_generation=recipe.batch,
            max_steps=sys.maxsize // 2**20,
            lr_scheduler_type="constant",
            max_grad_norm=recipe.train.max_grad_norm or 0.0,
            seed=recipe.train.seed,
            use_cpu=device.type == "cpu",
            bf16=dtype == torch.bfloat16,
            fp16=dtype == torch.float16,
            ddp_find_unused_parameters=True,  # An expert may get no token.
            save_strategy="no",
            logging_steps=100,
            report_to=[],
            disable_tqdm=True,
            **_OTHER_DEFAULTS | {checkpointing: False} | _typed(grpo.options),
        )
    except ValueError as error:
        raise SkerryError(f"grpo: TRL refuses these settings: {first_line(error)}") from None
    found._n_gpu = min(1, found.n_gpu)  # A rank has one GPU, however many it sees.
    return found
