# For in_a_fleet.py, which counts a picture as a token, and for trainer.py.
task: custom
train: {max_tokens: 100000}
