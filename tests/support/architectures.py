"""Small models of different shapes, and a loop that can spoil any of their modules."""

import contextlib
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import shardscope

WIDTH, CLASSES, BATCH, LENGTH, EXPERTS = 8, 5, 4, 6, 12
RATE = 1e-3
COLLAPSE, SPIKE, NAN, STEPS = 20, 35, 45, 50
"""The steps of an incident."""


def tokens():
    return torch.randint(CLASSES, (BATCH, LENGTH))


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc2, self.fc1 = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.fc2(self.fc1(x).tanh())


class BasicBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.BatchNorm2d(WIDTH)
        self.mlp = MLP()

    def forward(self, x):
        x = x + self.bn1(self.conv1(x)).relu()
        return x + self.mlp(x.movedim(1, -1)).movedim(-1, 1)


class ResNet(nn.Module):
    """With torchvision's names. Like the others, it defines its head first."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(WIDTH, CLASSES)
        self.conv1, self.bn1 = nn.Conv2d(3, WIDTH, 3, bias=False), nn.BatchNorm2d(WIDTH)
        self.layer1, self.layer2 = (nn.Sequential(BasicBlock(), BasicBlock()) for _ in range(2))

    def forward(self):
        x = self.bn1(self.conv1(torch.randn(BATCH, 3, 6, 6)))
        return self.fc(self.layer2(self.layer1(x)).mean(dim=(2, 3)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = MLP()

    def forward(self, x):
        return x + 0.1 * self.mlp(x)


class Deep(nn.Module):
    def __init__(self, layers=96, block=Block):
        super().__init__()
        self.head, self.norm = nn.Linear(WIDTH, CLASSES), nn.LayerNorm(WIDTH)
        self.layers = nn.ModuleList(block() for _ in range(layers))
        self.embed = nn.Embedding(CLASSES, WIDTH)

    def forward(self):
        x = self.embed(tokens())
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


class AttentionBlock(Block):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)

    def forward(self, x, memory):
        return super().forward(x + self.attention(x, memory, memory, need_weights=False)[0])


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.layers = nn.ModuleList(AttentionBlock() for _ in range(2))
        self.embed = nn.Embedding(CLASSES, WIDTH)

    def forward(self, memory=None):
        x = self.embed(tokens())
        for layer in self.layers:
            x = layer(x, x if memory is None else memory)
        return self.norm(x)


class EncoderDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.decoder, self.encoder = nn.Linear(WIDTH, CLASSES), Stack(), Stack()

    def forward(self):
        return self.head(self.decoder(self.encoder()))


class MixtureBlock(Block):
    """Token *t* goes to expert *t* mod 12, but experts 1 and 10 get none in the first step."""

    monitor = None

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.ModuleList(MLP() for _ in range(EXPERTS))
        self.idle = (1, 10)

    def forward(self, x):
        flat = super().forward(x).flatten(0, 1)
        choices = torch.arange(len(flat)) % EXPERTS
        choices[torch.isin(choices, torch.tensor(self.idle, dtype=torch.long))] = 0
        self.idle = ()
        weights = self.router(flat).softmax(dim=-1)
        self.monitor.observe(self.router, choices, experts=EXPERTS)
        output = flat.clone()
        for number in choices.unique().tolist():
            own = choices == number
            output[own] += weights[own, number, None] * self.experts[number](flat[own])
        return output.view_as(x)


class LSTMClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.classifier = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES))
        self.lstm = nn.LSTM(WIDTH, WIDTH, num_layers=2, batch_first=True)
        self.embedding = nn.Embedding(CLASSES, WIDTH)

    def forward(self):
        return self.classifier(self.lstm(self.embedding(tokens()))[0][:, -1])


class Architecture(NamedTuple):
    build: object
    top: list[str]
    """The lines of its activations, with all closed."""
    path: list[str]
    """From the top level down to a module ``fc2``."""
    head: str


def _stack(name):
    return [f"{name}.{part}" for part in ("embed", "layers.0", "layers.1", "norm")] + [name]


def _deep(layers):
    return ["embed", *(f"layers.{n}" for n in range(layers)), "norm", "head", "(root)"]


def _path(top, *parts):
    return [".".join([top, *parts[:count]]) for count in range(len(parts) + 1)]


ARCHITECTURES = {
    "resnet": Architecture(
        ResNet,
        ["conv1", "bn1", "layer1", "layer2", "fc", "(root)"],
        _path("layer2", "0", "mlp", "fc2"),
        "fc",
    ),
    "encoder-decoder": Architecture(
        EncoderDecoder,
        [*_stack("encoder"), *_stack("decoder"), "head", "(root)"],
        _path("decoder.layers.1", "mlp", "fc2"),
        "head",
    ),
    "moe": Architecture(
        lambda: Deep(2, MixtureBlock), _deep(2), _path("layers.1", "experts", "3", "fc2"), "head"
    ),
    "deep": Architecture(Deep, _deep(96), _path("layers.61", "mlp", "fc2"), "head"),
}


class Training:
    """Each step's data follow from its number, and the weights barely move."""

    def __init__(self, build, logdir, **options):
        torch.manual_seed(0)
        self.model = build()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=RATE)
        self.number, self._factors = options.get("start_step", 0), {}
        for name, module in self.model.named_modules():
            module.register_forward_hook(lambda _, __, output, name=name: self._scale(name, output))
        quiet = dict.fromkeys(["not_learning", "trend", "resume", "dead_experts"], False)
        options = {"charts": [], "strict": True, "alerts": quiet, **options}
        self.monitor = shardscope.watch(self.model, logdir=logdir, **options)
        for module in self.model.modules():
            if isinstance(module, MixtureBlock):
                module.monitor = self.monitor

    def _scale(self, name, output):
        return output * self._factors[name] if name in self._factors else output

    def step(self, factors=None):
        """``factors`` multiply some modules' outputs. A spoilt step leaves the weights alone."""
        self.number, self._factors = self.number + 1, factors or {}
        torch.manual_seed(self.number)
        self.optimizer.zero_grad()
        logits = self.model().flatten(0, -2)
        loss = F.cross_entropy(logits, torch.arange(len(logits)) % CLASSES)
        self.monitor.scalar("loss", loss)
        self.monitor.scalar("learning_rate", RATE)
        loss.backward()
        self.monitor.step()
        if not factors:
            self.optimizer.step()
        self.monitor.flush()

    def until(self, last, faults=None):
        """``faults`` has the factors of some steps."""
        while self.number < last:
            self.step((faults or {}).get(self.number + 1))


@contextlib.contextmanager
def training(build, logdir, **options):
    job = Training(build, logdir, **options)
    with job.monitor:
        yield job


def train(build, logdir, last, faults=None, **options):
    with training(build, logdir, **options) as job:
        job.until(last, faults)
