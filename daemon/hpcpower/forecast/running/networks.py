"""The networks. Importing this file imports torch."""

import torch
from torch import Tensor, nn

HIDDEN = 64
RECURRENT = 32


class Shared(nn.Module):
    """One network for jobs of every age. For each lead it weighs levels that it is shown, and adds a little.

    So it cannot stray far from what this job or its kin have drawn, whatever a new kind of job looks like.
    """

    centre: Tensor

    def __init__(self, columns: int, choices: int, leads: int) -> None:
        super().__init__()
        self.leads = leads
        self.register_buffer("centre", torch.zeros(columns))
        head = nn.Linear(HIDDEN, leads * (choices + 1))
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
        self.layers = nn.Sequential(nn.Linear(columns, HIDDEN), nn.SiLU(), nn.Linear(HIDDEN, HIDDEN), nn.SiLU(), head)

    def forward(self, rows: Tensor, levels: Tensor, paths: Tensor) -> Tensor:
        scores = self.layers(rows - self.centre).view(len(rows), self.leads, -1)
        choices = torch.cat([levels[:, None].expand(-1, self.leads, -1), paths], dim=2)
        reach = levels.abs().mean(dim=1, keepdim=True) + 0.005
        change: Tensor = (scores[..., :-1].softmax(dim=2) * choices).sum(dim=2) + scores[..., -1] * reach
        return change


class Recurrent(nn.Module):
    """One of VRNN's sub-models."""

    def __init__(self, leads: int) -> None:
        super().__init__()
        self.memory = nn.LSTM(1, RECURRENT, batch_first=True)
        self.head = nn.Linear(RECURRENT, leads)

    def forward(self, history: Tensor) -> Tensor:
        future: Tensor = self.head(self.memory(history[..., None])[0][:, -1])
        return future
