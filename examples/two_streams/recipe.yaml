# skerry run examples/two_streams/recipe.yaml --run-dir runs/streams --trust-remote-code
task_class: task.py:SoundAndVision
task_options: {width: 64}
train: {epochs: 4, total_batch_size: 32, lr: 3e-3}
