"""A vision-language model learns colours, as a plain TRL script: `python vision.py MODEL`."""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from PIL import Image
from trl import SFTConfig, SFTTrainer

pictures = [
    {
        "images": [Image.new("RGB", (size, size), colour)],
        "prompt": [{"role": "user", "content": "Which colour is this?"}],
        "completion": [{"role": "assistant", "content": f"It is {colour}."}],
    }
    for colour in ("red", "green", "blue", "yellow")
    for size in range(32, 82)
]
rows = Dataset.from_list(pictures).train_test_split(8, seed=0)

SFTTrainer(
    sys.argv[1],
    SFTConfig(learning_rate=1e-3, max_length=None, bf16=torch.cuda.is_available()),
    train_dataset=rows["train"],
    eval_dataset=rows["test"],
    peft_config=LoraConfig(target_modules=["q_proj", "v_proj"]),
).train()
