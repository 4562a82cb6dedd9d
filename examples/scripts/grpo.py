"""GRPO on sums, as a plain TRL script: `python grpo.py MODEL`."""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer


def correct(completions, answer, **_):
    return [float(right in it[0]["content"]) for it, right in zip(completions, answer, strict=True)]


def brief(completions, **_):
    return [-0.01 * len(it[0]["content"]) for it in completions]


sums = [
    {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)}
    for a in range(20)
    for b in range(20)
]
rows = Dataset.from_list(sums).train_test_split(8, seed=0)

GRPOTrainer(
    sys.argv[1],
    [correct, brief],
    GRPOConfig(
        learning_rate=1e-4,
        num_generations=4,
        max_completion_length=16,
        bf16=torch.cuda.is_available(),
    ),
    train_dataset=rows["train"],
    eval_dataset=rows["test"],
    peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
).train()
