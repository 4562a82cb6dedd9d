"""What a simulated learner trains: a linear classifier, by one of torch's own optimizers."""

from dataclasses import dataclass

import numpy as np
import torch

CLASSES = 8
OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, weight_decay=0, fused=True),
    "sgd": lambda parameters: torch.optim.SGD(parameters, momentum=0.9, fused=True),
}


@dataclass(frozen=True)
class Rows:
    """Each is the centre of its class, plus noise."""

    spread: float = 4.0
    """Of the noise. At 0.5 the rows are easy, and the loss goes to 0."""
    classes: tuple = tuple(range(CLASSES))
    mislabelled: float = 0.0


class Classifier:
    """It trains `fragments` in place."""

    def __init__(self, fragments, rows, optimizer, noise):
        self._fragments, self._rows, self._noise = fragments, rows, noise
        self._parameters = [torch.from_numpy(it) for it in fragments]
        features = sum(map(len, fragments)) // CLASSES
        self._centres = np.random.default_rng(0).standard_normal((CLASSES, features), np.float32)
        self.optimizer = OPTIMIZERS[optimizer](self._parameters)

    def step(self, count, rate):
        """On `count` new rows. Returns their loss."""
        rows, noise, each = self._rows, self._noise, np.arange(count)
        labels = np.array(rows.classes)[noise.integers(len(rows.classes), size=count)]
        inputs = self._centres[labels]
        inputs += rows.spread * noise.standard_normal(inputs.shape, np.float32)
        labels[noise.random(count) < rows.mislabelled] = noise.integers(CLASSES)
        logits = inputs @ np.concatenate(self._fragments).reshape(-1, CLASSES)
        errors = np.exp(logits - logits.max(1, keepdims=True))
        errors /= errors.sum(1, keepdims=True)
        loss = -np.log(errors[each, labels] + 1e-30).mean()
        errors[each, labels] -= 1
        gradient = (inputs.T @ errors).ravel() / count
        gradient /= max(1.0, np.linalg.norm(gradient))
        parts = torch.from_numpy(gradient).split([len(it) for it in self._fragments])
        for parameter, part in zip(self._parameters, parts, strict=True):
            parameter.grad = part
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        return float(loss)
