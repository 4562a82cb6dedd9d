"""Judges the keys that nothing translates: they have no effect here, or are refused with advice."""

import re

from .translation import Keys

_NO_EFFECT = (
    # Logging, saving and publishing
    r"output_dir|logging_steps|debug|strict|hub_\w+|push_dataset_to_hub|hf_use_auth_token",
    r"save_\w+|saves_per_epoch|(auto_)?resume_from_checkpoints|merge_(lora|method)",
    r"(use_)?(wandb|mlflow|comet|swanlab|trackio|otel|gradio)(_\w+)?|hf_mlflow_\w+",
    r"profiler_\w+|include_tok\w+|include_tkps|loss_watchdog_\w+|generat(e|ion)_\w+",
    r"eval_(batch_size|sample_packing|table_size|max_new_tokens|strategy|steps|causal_lm_metrics)",
    r"evaluation_strategy|do_causal_lm_eval|num_generation_samples|tokenizer_save_jinja_files",
    # Kernels and memory
    r"attn_implementation|torch_dtype",
    r"liger_\w+|\w+_kernels?|(?!s2)\w+_attention|flash_\w+|\w+_attn_\w+|sdpa_varlen|tiled_mlp\w*",
    r"(cut|chunked)_cross_entropy\w*|experts_implementation|use_(scatter|sonic)moe|tf32|fp8\w*",
    r"(gradient|selective)_checkpointing\w*|\w+_offloading|torch_compile\w*|dsv4_\w+|gc_\w+",
    r"torch_empty_cache_steps|auto_find_batch_size|low_cpu_mem_usage|lora_on_cpu|torchdistx_path",
    r"dpo_padding_free|precompute_ref_log_probs|batch_flattening|lora_fan_in_fan_out|fp32_norm\w+",
    r"embeddings_skip_upcast|peft_autocast_adapter_dtype|qlora_sharded_model_loading",
    # Devices
    r"deep(speed|compile)|fsdp\w*|ddp\w*|dp_\w+|\w+_parallel_\w+|heads_k_stride|device(_map)?",
    r"local_rank|world_size|use_ray|ray_\w+|resources_per_worker|accelerator_config|vllm",
    r"max_memory|gpu_memory_limit|experimental_skip_move_to_device",
    # Preparing and loading the data and the model
    r"dataset_(prepared_path|processes|num_proc|keep_in_memory)|dataloader_\w+|shuffle_\w+",
    r"remove_unused_columns|pad_to_\w+|group_by_length|sample_packing_\w+|multipack_\w+|total_\w+",
    r"max_packed_sequence_len|tokenizer_(type|use_fast)|base_model_ignore_patterns|eot_tokens",
    r"is_\w+_derived_model|resize_token_embeddings_to_32x|mean_resizing_embeddings",
)
_SCRIPT = "run TRL's trainer for it as a script, with task: custom"
_WITHOUT = "Remove the key to train without it"
_REFUSED = {
    r"(process_)?reward_model|num_labels|center_rewards\w+": f"for a reward model, {_SCRIPT}",
    r"pretraining_dataset|streaming\w*|pretrain\w+": (
        "Skerry reads data from files, and does not stream. Name a part of it in `datasets`, with "
        "`type: completion` and a split such as train[:1%]"
    ),
    r"qat|quantization|llmcompressor|nvfp4\w+|use_onebitllms": (
        f"Skerry does not train for a quantization. {_WITHOUT}, and quantize the export"
    ),
    r"gptq\w*": "Skerry cannot train GPTQ weights. Name the unquantized model, with adapter: qlora",
    r"unfrozen_parameters": (
        "Skerry trains an adapter, or the whole language model. Name those modules in "
        "lora_modules_to_save beside an adapter, or remove the key"
    ),
    r"relora\w*|jagged_\w+|lisa_\w+|loraplus_\w+|peft\w*|lora_\w+_pattern": (
        f"Skerry has plain LoRA, DoRA and rsLoRA. {_WITHOUT}"
    ),
    r"resume_from_checkpoint": "name an adapter's checkpoint in lora_model_dir, or else base_model",
    r"tokenizer_config|base_model_config|cls_model_config": (
        "Skerry takes the tokenizer and the config from base_model. Save them together in a folder"
    ),
    r"dataset_exact_deduplication|min_sample_len|drop_system_message|split_thinking|shards\w*": (
        "Skerry trains the rows as they are. Change the data first, and remove the key"
    ),
    r"curriculum_sampling": "a fleet shuffles its rows. Remove the key, or train in stages",
    r"image_(size|resize_algorithm)|processor_kwargs": (
        "the model's own processor sizes pictures. Resize the files, and remove the key"
    ),
    r"trl|ebft|orpo_\w+|kto_\w+|simpo_\w+|cpo_\w+": "it belongs to a kind of `rl` that is refused",
}
_PLUGINS_WITHOUT_EFFECT = "cut_cross_entropy|liger|kernels|expert_parallel|swanlab"


def settle(keys: Keys) -> None:
    for name, value in list(keys.left.items()):
        is_off = value in (None, False, "", [], {})
        if is_off or any(re.fullmatch(pattern, name) for pattern in _NO_EFFECT):
            keys.has_no_effect(name)
        elif name == "plugins":
            _settle_plugins(keys, value if isinstance(value, list) else [value])
        else:
            advice = (advice for pattern, advice in _REFUSED.items() if re.fullmatch(pattern, name))
            keys.refuse(name, next(advice, f"Skerry has nothing like it. {_WITHOUT}"))


def _settle_plugins(keys: Keys, plugins: list[object]) -> None:
    harmless = rf"axolotl\.integrations\.({_PLUGINS_WITHOUT_EFFECT})\..*"
    if others := [str(plugin) for plugin in plugins if not re.fullmatch(harmless, str(plugin))]:
        keys.refuse("plugins", f"Skerry runs no {others[0][:100]}. Remove it to train without it")
    else:
        keys.has_no_effect("plugins")
