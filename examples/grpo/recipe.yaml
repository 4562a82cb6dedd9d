task: grpo
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {path: sums.jsonl, holdout_rows: 33}
rewards:
  - last_number
  - {name: rewards.py:brief, weight: 0.3}
grpo: {generations: 8, max_new_tokens: 16}
train: {lr: 1e-4, total_batch_size: 4}
