# LoRA on maths word problems. The README says where to get GSM8K: put train.jsonl and
# test.jsonl in examples/gsm8k/, or point to them with --set data.path=... --set data.eval_path=...
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
tuning: {method: lora, rank: 16}
data:
  path: gsm8k/train.jsonl
  eval_path: gsm8k/test.jsonl
  columns: {prompt: question, completion: answer}
  max_length: 384
train:
  epochs: 1
  total_batch_size: 8
  lr: 5e-4
