"""A reward model, as a plain TRL script: `python reward.py MODEL ROWS.jsonl`."""

import sys

import torch
from datasets import load_dataset
from peft import LoraConfig
from trl import RewardConfig, RewardTrainer

model, path = sys.argv[1:]
# The seed makes every learner hold out the same rows.
rows = load_dataset("json", data_files=path, split="train").train_test_split(0.1, seed=0)

RewardTrainer(
    model,
    RewardConfig(learning_rate=1e-3, bf16=torch.cuda.is_available()),
    train_dataset=rows["train"],
    eval_dataset=rows["test"],
    peft_config=LoraConfig(task_type="SEQ_CLS", target_modules="all-linear"),
).train()
