data:
  mix:
  - path: /PINNED/pairs.jsonl
    weight: 3
  - path: /PINNED/more-pairs.jsonl
model:
  add_tokens:
  - <tool>
  name: /PINNED/model
snapshots:
  every_rounds: 6
  keep: 2
sync:
  fragments: 2
  interval_steps: 4
task: dpo
train:
  batch_size: 2
  lr: 0.01
tuning:
  method: lora
  rank: 2
