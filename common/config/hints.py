"""What to write in place of a key that the recipe lacks, such as one of axolotl's or TRL's."""

import difflib
from collections.abc import Sequence

_SAME = {
    "model.name": "base_model model_name model_name_or_path model_id pretrained_model_name_or_path",
    "model.revision": "model_revision revision_of_model",
    "model.dtype": "bf16 fp16 torch_dtype tf32",
    "model.attn_implementation": "flash_attention flash_attn sdp_attention xformers_attention",
    "model.add_tokens": "tokens additional_special_tokens",
    "model.adapter": "lora_model_dir adapter_name_or_path",
    "model.config": "overrides_of_model_config model_config rope_scaling rope_theta",
    "tuning.method": "adapter use_peft load_in_4bit load_in_8bit finetuning_type quantization_bit",
    "tuning.rank": "lora_r lora_rank r",
    "tuning.alpha": "lora_alpha",
    "tuning.dropout": "lora_dropout",
    "tuning.targets": "lora_target_modules lora_target_linear lora_target target_modules",
    "tuning.modules_to_save": "lora_modules_to_save",
    "tuning.dora": "peft_use_dora use_dora",
    "tuning.rslora": "peft_use_rslora use_rslora",
    "data.path": "dataset dataset_name train_file data_files",
    "data.pictures": "image_folder media_dir",
    "data.mix": "datasets",
    "data.subset": "dataset_config",
    "data.split": "dataset_train_split",
    "data.eval_split": "dataset_test_split",
    "data.eval_path": "test_datasets eval_dataset",
    "data.holdout_share": "val_set_size val_size",
    "data.columns": "dataset_text_field field_messages",
    "data.max_length": "sequence_len max_seq_length max_seq_len cutoff_len",
    "data.packing": "sample_packing padding_free",
    "data.train_on": "train_on_inputs completion_only_loss assistant_only_loss train_on_prompt",
    "data.chat_template": "template chat_template_path chat_template_jinja",
    "train.lr": "learning_rate",
    "train.epochs": "num_epochs num_train_epochs",
    "train.total_batch_size": "gradient_accumulation_steps global_batch_size",
    "train.micro_batch_size": "per_device_train_batch_size",
    "train.optimizer": "optim",
    "train.schedule": "lr_scheduler lr_scheduler_type",
    "train.warmup": "warmup_ratio",
    "train.betas": "adam_beta1 adam_beta2",
    "train.shard": "fsdp fsdp_config deepspeed",
    "train.compile": "torch_compile",
    "task": "rl stage",
    "dpo.beta": "beta rl_beta dpo_beta pref_beta",
    "eval.every": "eval_steps evals_per_epoch eval_strategy evaluation_strategy",
    "eval.patience": "early_stopping_patience",
    "snapshots.every_rounds": "save_steps saves_per_epoch save_strategy",
    "snapshots.keep": "save_total_limit",
    "log.name": "run_name wandb_name",
    "log.tensorboard or log.wandb_project": "report_to use_tensorboard",
    "the flag --run-dir": "output_dir resume_from_checkpoint",
    "`skerry export --out hf://OWNER/NAME`": "hub_model_id push_to_hub",
    "the flag --trust-remote-code": "trust_remote_code",
}
_BY_FOREIGN_NAME = {name: key for key, names in _SAME.items() for name in names.split()}
_NEEDLESS = {
    *("logging_steps", "model_type", "tokenizer_type", "dataset_prepared_path", "strict", "type"),
    *("pad_to_sequence_len", "group_by_length", "dataloader_num_workers", "remove_unused_columns"),
    *("per_device_eval_batch_size", "eval_sample_packing", "local_rank", "do_train", "do_eval"),
}


def hint(given: str, known: Sequence[str]) -> str:
    """`given` and `known` are dotted keys."""
    name = given.rpartition(".")[2]
    if name in _NEEDLESS:
        return "Skerry needs no such setting: leave it out."
    if name in _BY_FOREIGN_NAME:
        return f"Did you mean {_BY_FOREIGN_NAME[name]}?"

    def likeness(key: str) -> tuple[bool, float]:
        """A key of the same name in another section comes first."""
        own_name = key.rpartition(".")[2]
        of_keys = difflib.SequenceMatcher(None, given, key).ratio()
        return name == own_name, of_keys + difflib.SequenceMatcher(None, name, own_name).ratio()

    sections = sorted({key.split(".")[0] for key in known})
    return f"Did you mean {max([*known, *sections], key=likeness)}?"
