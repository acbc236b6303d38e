"""An LSTM language model as it is classically trained: SGD at a high rate, and tight clipping."""

import torch
import torch.nn.functional as F
from torch import nn

from corpus.recipes.loop import train
from corpus.recording import VOCABULARY


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 96)
        self.drop = nn.Dropout(0.2)
        self.lstm = nn.LSTM(96, 96, 2, batch_first=True, dropout=0.2)
        self.head = nn.Linear(96, VOCABULARY)
        nn.init.uniform_(self.embed.weight, -0.1, 0.1)

    def forward(self, tokens):
        return self.head(self.drop(self.lstm(self.drop(self.embed(tokens)))[0]))


def lstm(run):
    model = LanguageModel()
    optimizer = torch.optim.SGD(model.parameters(), 20.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 800, 0.25)

    def loss_of_batch():
        tokens = run.text("bible", 20, 36)
        return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    train(run, model, [optimizer], loss_of_batch, 1200, [scheduler], max_norm=0.25)
