"""A transformers Trainer in a fleet: `python trainer.py [MODEL]`."""

import sys

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

from skerry.learner import FleetCallback

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
rows = [tokenizer(f"{a} and {b} make {a + b}.") for a in range(50) for b in range(50)]

Trainer(
    AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
    # The fleet ends the training, so max_steps only has to be large enough.
    TrainingArguments(max_steps=100_000, learning_rate=3e-4, logging_steps=10, save_strategy="no"),
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=rows,
    callbacks=[FleetCallback()],
).train()
