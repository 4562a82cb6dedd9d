task: custom
script: vision.py
script_args: ["{model}"]
script_requirements: [trl, pillow]
model: {name: HuggingFaceTB/SmolVLM-256M-Instruct}
train: {epochs: 1}
