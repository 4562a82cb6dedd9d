"""A small convolutional network learns to tell upright bars from flat ones."""

import torch
from torch import nn


def bars(count):
    pictures, is_flat = torch.randn(count, 1, 12, 12), torch.rand(count) < 0.5
    pictures[torch.arange(count), 0, :, torch.randint(12, [count])] += 1.5
    pictures[is_flat] = pictures[is_flat].transpose(2, 3)
    return pictures, is_flat.long()


def network():
    layers = nn.Conv2d(1, 8, 7), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(8, 2)
    return nn.Sequential(*layers)


def train():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in range(10_000):
        pictures, labels = bars(64)
        loss = nn.functional.cross_entropy(model(pictures), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 500 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    train()
