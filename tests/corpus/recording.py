"""What a recipe is given: its data, its length, and the faults to plant in it."""

import contextlib
import functools
import gzip
import math
import subprocess
from pathlib import Path

import numpy as np
import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from corpus.catalogue import JUNK_STEP, LAST_STEP, NAN_STEP, RATE_STEP

VOCABULARY = 1024
END_OF_TEXT = "<|endoftext|>"


class Finished(Exception):
    """Ends a run with faults early, whatever the trainer, so that it keeps its full schedule."""


class Recording:
    """One run of one recipe. ``scenario`` is "healthy", "incidents" or "high_rate"."""

    def __init__(self, folder, name, scenario, recipe):
        self.scratch = Path(folder) / "scratch"
        self.logdir = str(Path(folder) / f"{name}.{scenario}")
        self.scenario = scenario
        self.options = {"logdir": self.logdir, "charts": [], "strict": True}
        self.step = 1
        """The step that is under way. The recipe calls ``end_step`` after each."""
        self._recipe = recipe
        self._random = torch.Generator().manual_seed(0)
        self.scratch.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        register_optimizer_step_pre_hook(lambda optimizer, *_: self._scale_rate(optimizer, 1))
        register_optimizer_step_post_hook(lambda optimizer, *_: self._scale_rate(optimizer, -1))

    def end_step(self):
        self.step += 1
        if self.step > LAST_STEP.get(self.scenario, math.inf):
            raise Finished

    @contextlib.contextmanager
    def without_faults(self):
        scenario, self.scenario = self.scenario, "healthy"
        yield
        self.scenario = scenario

    def is_junk(self, step=None):
        return self.scenario == "incidents" and (step or self.step) == JUNK_STEP

    def plant_nan(self, model):
        """Have one element of the faulty module's output turn NaN. Call this before ``watch``."""

        def spoil(module, inputs, output):
            is_due = self.scenario == "incidents" and self.step == NAN_STEP
            if not (is_due and module.training and torch.is_grad_enabled()):
                return None
            tensor = output[0] if isinstance(output, tuple) else output
            poison = torch.zeros(tensor.shape, dtype=tensor.dtype)
            poison.view(-1)[0] = math.nan
            return (tensor + poison, *output[1:]) if isinstance(output, tuple) else tensor + poison

        modules = {
            name.replace("._checkpoint_wrapped_module", ""): module
            for name, module in model.named_modules()
        }
        modules[self._recipe.faulty_module].register_forward_hook(spoil)

    def text(self, source, rows, length, step=None):
        """A batch of tokens: consecutive ones from random places, or junk."""
        if self.is_junk(step):
            return self.junk_tokens(rows, length)
        tokens = tokens_of(source, self.scratch)
        starts = torch.randint(len(tokens) - length, (rows, 1), generator=self._random)
        return tokens[starts + torch.arange(length)]

    def junk_tokens(self, *shape):
        return torch.randint(1, VOCABULARY, shape, generator=self._random)

    def images(self, count):
        """A batch of images in [0, 1] and their labels. Junk images are static."""
        images, labels = fashion_mnist()
        chosen = torch.randint(len(images), (count,), generator=self._random)
        if self.is_junk():
            return torch.rand(count, 1, 28, 28, generator=self._random), labels[chosen]
        return images[chosen] / 255, labels[chosen]

    def _scale_rate(self, optimizer, power):
        """Raise the rate just for the update, since each trainer's schedule sets it anew."""
        first_step = {"incidents": RATE_STEP, "high_rate": 1}.get(self.scenario, math.inf)
        if self.step >= first_step:
            for group in optimizer.param_groups:
                if "lr" in group:  # torchtitan's container of optimizers has none.
                    group["lr"] = group["lr"] * self._recipe.rate_factor**power


def documents(source):
    """Texts from the Debian packages python3.11-doc, fortunes and bible-kjv."""
    if source == "python":
        files = sorted(Path("/usr/share/doc/python3.11/html/_sources").rglob("*.txt"))
        return [file.read_text() for file in files]
    if source == "fortunes":
        files = sorted(Path("/usr/share/games/fortunes").glob("*.u8"))
        return [text for file in files for text in file.read_text().split("\n%\n") if text]
    printed = subprocess.run(["bible", "gen1:1-rev22:21"], capture_output=True, text=True)
    return printed.stdout.split("\n\n")


@functools.cache
def tokenizer(scratch):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    file = str(scratch / "tokenizer.json")
    if not Path(file).exists():
        new = ByteLevelBPETokenizer()
        texts = documents("python") + documents("fortunes")
        new.train_from_iterator(texts, VOCABULARY, special_tokens=[END_OF_TEXT])
        new.save(file)
    special = {"eos_token": END_OF_TEXT, "pad_token": END_OF_TEXT}
    return PreTrainedTokenizerFast(tokenizer_file=file, **special)


@functools.cache
def tokens_of(source, scratch):
    file = scratch / f"{source}.pt"
    if not file.exists():
        encoded = tokenizer(scratch)([text + END_OF_TEXT for text in documents(source)])
        torch.save(torch.tensor([token for text in encoded.input_ids for token in text]), file)
    return torch.load(file)


@functools.cache
def fashion_mnist():
    """From the Debian package dataset-fashion-mnist, by Zalando Research (MIT licence)."""
    folder = Path("/usr/share/datasets/fashion-mnist")

    def read(name, header):
        data = gzip.decompress((folder / name).read_bytes())
        return torch.from_numpy(np.frombuffer(data, np.uint8, offset=header).copy())

    images = read("train-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)
    return images, read("train-labels-idx1-ubyte.gz", 8).long()
