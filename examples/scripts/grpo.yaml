task: custom
script: grpo.py
script_args: ["{model}"]
script_requirements: [trl]
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
train: {epochs: 1}
