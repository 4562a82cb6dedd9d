# Each row of pairs.jsonl has a prompt, and a chosen and a rejected answer.
task: custom
script: reward.py
script_args: ["{model}", "{data}"]
script_requirements: [trl]
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {path: pairs.jsonl}
train: {epochs: 1}
