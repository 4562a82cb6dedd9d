data:
  eval_path: /PINNED/test.jsonl
  path: /PINNED/train.jsonl
model:
  name: /PINNED/model
snapshots:
  every_rounds: 6
  keep: 2
sync:
  fragments: 2
  interval_steps: 4
train:
  batch_size: 2
  lr: 0.01
tuning:
  method: full
  rank: 2
