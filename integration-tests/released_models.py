"""The models that the files in released/ hold. Pickles name these classes, so they must not change."""

import torch
import torch.nn.functional as F
from torch import nn

CLASSES, WIDTH = 301, 4


class Config:
    use_cache = True


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = Config()
        self.embed, self.head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES, bias=False)
        self.head.weight = self.embed.weight
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 32), nn.Tanh(), nn.Linear(32, WIDTH)) for _ in range(3)
        )

    def get_output_embeddings(self):
        return self.head

    def forward(self, ids, labels=None, use_cache=None):
        hidden = self.embed(ids)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        logits = self.head(hidden)
        return F.cross_entropy(logits, labels), logits


def batch():
    ids = torch.arange(64) * 7 % CLASSES
    return ids, ids.roll(1)


def train_one_step(model, optimizer):
    model(*batch())[0].backward()
    optimizer.step()
    optimizer.zero_grad()
