"""The same network on a fixed data set: the fleet shares out its rows, and sets the rate."""

import torch
from alone import bars, network
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from skerry.learner import connect

torch.manual_seed(0)  # Every learner must have the same rows.
dataset, model = TensorDataset(*bars(2000)), network()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

with connect(model, optimizer=optimizer, rows=len(dataset)) as fleet:
    fleet.scheduler(optimizer)
    loader = DataLoader(dataset, batch_sampler=fleet.sampler)
    while not fleet.finished:
        for pictures, labels in loader:
            loss = nn.functional.cross_entropy(model(pictures), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            fleet.step(tokens=len(labels), loss=loss.item())
