"""One model denoises a clip and its sound together: a dot moves, and the pitch follows it."""

import torch
from torch import nn

from skerry.learner import Task

FRAMES, PIXELS, SAMPLES = 4, 8, 16


class TwoStreams(nn.Module):
    """Each stream has its own way in and out, and the layers between see both."""

    def __init__(self, width):
        super().__init__()
        self.video_in, self.audio_in = nn.Linear(PIXELS + 1, width), nn.Linear(SAMPLES + 1, width)
        self.places = nn.Parameter(0.1 * torch.randn(2 * FRAMES, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True) for _ in range(2)
        )
        self.video_out, self.audio_out = nn.Linear(width, PIXELS), nn.Linear(width, SAMPLES)

    def forward(self, video, audio, level):
        level = level.expand(-1, FRAMES, 1)
        seen = self.video_in(torch.cat([video, level], 2))
        heard = self.audio_in(torch.cat([audio, level], 2))
        tokens = torch.cat([seen, heard], 1) + self.places
        for layer in self.layers:
            tokens = layer(tokens)
        return self.video_out(tokens[:, :FRAMES]), self.audio_out(tokens[:, FRAMES:])


class SoundAndVision(Task):
    def model(self):
        return TwoStreams(self.options["width"])

    def rows(self, files):
        """Made up here. A task with a `data.path` would read `files`."""
        return [(row % PIXELS, row // PIXELS % 3 - 1) for row in range(960)]

    def loss(self, model, rows, random):
        """Flow matching, with one noise level for both streams."""
        starts, speeds = torch.tensor(rows).T[..., None]
        places = (starts + speeds * torch.arange(FRAMES)) % PIXELS
        video = 2.0 * nn.functional.one_hot(places, PIXELS) - 1
        audio = torch.sin((places[..., None] + 1) * torch.linspace(0, 5, SAMPLES))
        level = torch.rand(len(rows), 1, 1, generator=random)
        flows = [torch.randn(it.shape, generator=random) - it for it in (video, audio)]
        inputs = video + level * flows[0], audio + level * flows[1], level
        device = next(model.parameters()).device
        outputs = model(*(it.to(device) for it in inputs))
        pairs = zip(outputs, flows, strict=True)
        return sum((output - flow.to(device)).square().mean() for output, flow in pairs)
