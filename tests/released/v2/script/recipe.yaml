model:
  name: /PINNED/model
script: /PINNED/script.py
script_args:
- '{model}'
snapshots:
  every_rounds: 6
  keep: 2
sync:
  fragments: 2
  interval_steps: 4
task: custom
train:
  max_tokens: 3000
