data:
  eval_path: /PINNED/test.jsonl
  path: /PINNED/train.jsonl
model:
  name: /PINNED/model
train:
  batch_size: 2
  lr: 0.01
tuning:
  method: lora
  rank: 2
