# A LoRA for SDXL, from a folder of pictures that each have a caption in a .txt of the same name.
task: diffusion
model: {name: stabilityai/stable-diffusion-xl-base-1.0}
tuning: {method: lora, rank: 16}
data: {path: pictures, resolution: 1024}
train: {epochs: 20, total_batch_size: 4, lr: 1e-4, gradient_checkpointing: true}
