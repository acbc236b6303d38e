"""Healthy runs of several hundred steps, each with something that could pass for a fault."""

import math
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardscope
import tensor_parallel
from support.jobs import GPT, WIDTH, Job, MegatronJob, Resumed, add_adapters, draw_text

HEALTHY = {}
STEPS = 300


def healthy(job):
    job.steps = STEPS
    HEALTHY[job.__name__] = job
    return job


@healthy
class TheTensorParallelExample:
    stack, size = "tp", 2

    @classmethod
    def main(cls, logdir):
        training = tensor_parallel.Training(layers=2)
        monitor = shardscope.watch(training.model, training.optimizer, logdir=logdir, strict=True)
        with monitor:
            return [loss for _, loss in training.steps(cls.steps, monitor)]


@healthy
class TheFsdpExample:
    stack, size = "fsdp", 4

    @classmethod
    def main(cls, logdir):
        import fsdp_and_tensor_parallel

        return fsdp_and_tensor_parallel.train(cls.steps, logdir)


@healthy
class WarmUpFromZeroAndDecayToZero(Job):
    max_norm, microbatches, dropout = 0.5, 2, 0.1
    options = {"kinds": ["activation", "activation_grad", "weight", "weight_grad", "update"]}

    def before_step(self):
        warm_up = min(max(self.step - 15, 0) / 60, 1)
        self.set_rate(1e-2 * warm_up * (1 + math.cos(math.pi * min(self.step / 280, 1))) / 2)


@healthy
class FrozenPartsThatThaw(Job):
    """By requires_grad, by a rate of zero, and by deleting the gradient."""

    def prepare(self):
        self.gpt.layers[0].requires_grad_(False)

    def wrap(self):
        return self.gpt

    def make_optimizer(self):
        rest = [own for name, own in self.gpt.named_parameters() if name != "tokens.weight"]
        groups = [{"params": rest}, {"params": [self.gpt.tokens.weight], "lr": 0.0}]
        return torch.optim.AdamW(groups, self.rate)

    def before_step(self):
        if self.step == 100:
            self.gpt.layers[0].requires_grad_(True)
            self.set_rate(self.rate)

    def finish_gradients(self):
        if self.step < 50:
            self.gpt.positions.weight.grad = None
        for weight in self.gpt.parameters():
            if weight.grad is not None:
                dist.all_reduce(weight.grad)
                weight.grad /= 2


@healthy
class LoraWithAZeroStart(Job):
    def prepare(self):
        add_adapters(self.gpt)

    def before_step(self):
        self.set_rate(1e-3 * min((self.step - 1) / 200, 1))


@healthy
class LossScalerWithOverflows(Job):
    max_norm = 1.0

    def prepare(self):
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**32, growth_interval=20)

    def loss(self, batch):
        with torch.autocast("cpu", torch.float16):
            return super().loss(batch)

    def backward(self, loss):
        self.scaler.scale(loss).backward()

    def finish_gradients(self):
        self.scaler.unscale_(self.optimizer)
        super().finish_gradients()

    def update(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()


class Mixture(nn.Module):
    """One expert never gets a token, and one only from step 100 on."""

    def __init__(self, get_step):
        super().__init__()
        self.get_step = get_step
        self.router = nn.Linear(4 * WIDTH, 4)
        self.experts = nn.ModuleList(nn.Linear(4 * WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        closed = torch.tensor([0, 0, 50.0 * (self.get_step() < 100), 50])
        share, choice = (self.router(x) - closed).softmax(-1).max(-1)
        output = x.new_zeros(*x.shape[:-1], WIDTH)
        for number, expert in enumerate(self.experts):
            if (choice == number).any():
                output[choice == number] = expert(x[choice == number])
        return output * share[..., None]


@healthy
class IdleExperts(Job):
    def prepare(self):
        self.gpt.layers[1].down = Mixture(lambda: self.step)


@healthy
class SparseEmbeddingsWithTheirOwnOptimizer(Job):
    stack, size = "alone", 1

    def prepare(self):
        self.gpt.tokens.sparse = True

    def make_optimizer(self):
        self.dense = [own for own in self.trained() if own is not self.gpt.tokens.weight]
        sparse = torch.optim.SparseAdam([self.gpt.tokens.weight], self.rate)
        return [torch.optim.AdamW(self.dense, self.rate), sparse]

    def zero_grad(self):
        self.gpt.zero_grad()

    def finish_gradients(self):
        nn.utils.clip_grad_norm_(self.dense, 0.5)

    def update(self):
        for optimizer in self.optimizer:
            optimizer.step()


@healthy
class TiedWeightsAndCheckpointing(Job):
    stack, microbatches, max_norm = "fsdp", 2, 1.0

    def prepare(self):
        nn.init.normal_(self.gpt.tokens.weight, std=0.02)
        self.gpt.head.weight = self.gpt.tokens.weight
        layer = self.gpt.layers[1]
        layer.forward = lambda x, run=layer.forward: checkpoint(run, x, use_reentrant=False)


@healthy
class RampOfBatchSizeAndLength(Job):
    stack, size = "tp", 2

    def before_step(self):
        self.rows = 2 ** min(self.step // 40, 4)
        self.length = min(4 + self.step // 5, 48)
        self.microbatches = 1 + (self.step > 250)


@healthy
class ClippingEachWeightByItsOwnSize(Job):
    def finish_gradients(self):
        for weight in self.trained():
            limit = 0.01 * weight.detach().norm().clamp(min=0.1)
            weight.grad.mul_((limit / weight.grad.norm()).clamp(max=1))


@healthy
class ShortLastBatches(Job):
    stack, size = "alone", 1

    def before_step(self):
        self.rows = 1 if self.step % 45 == 0 else 64


@healthy
class ShortBatchOnOneReplica(Job):
    def before_step(self):
        self.rows = 1 if self.step % 45 == 0 and self.rank == 1 else 32


@healthy
class SoundResumeAfterACrash(Resumed):
    stack, saved_at, stopped_at, max_norm = "ddp", 150, 170, 0.2


@healthy
class SoundResumeBetweenStoredSteps(Resumed):
    stack, saved_at, stopped_at = "fsdp", 133, 133
    options = {"every": 2, "store_every": 50}


@healthy
class SoundResumeInAnotherLayout(Job):
    """From DDP to FSDP."""

    stack = "fsdp"

    @classmethod
    def main(cls, logdir):
        from torch.distributed.checkpoint.state_dict import (
            StateDictOptions,
            get_state_dict,
            set_state_dict,
        )

        first, second, whole = Job(), cls(), StateDictOptions(full_state_dict=True)
        losses = first.train(logdir, 150)
        weights, state = get_state_dict(first.model, first.optimizer, options=whole)
        set_state_dict(
            second.model,
            second.optimizer,
            model_state_dict=weights,
            optim_state_dict=state,
            options=whole,
        )
        second.step = 150
        return losses + second.train(logdir, cls.steps)


@healthy
class ClippingByHandAndByValue(Job):
    stack, size, microbatches = "alone", 1, 2

    def finish_gradients(self):
        gradients = [weight.grad for weight in self.trained()]
        if self.step < 40:
            for gradient in gradients:
                gradient.clamp_(-0.003, 0.003)
        elif self.step < 80:
            nn.utils.clip_grad_value_(self.trained(), 0.003)
        else:
            norm = torch.stack([gradient.norm() for gradient in gradients]).norm()
            for gradient in gradients:
                gradient.mul_(min(0.1 / norm, 1))


@healthy
class FlatParametersInMixedPrecision(Job):
    stack, microbatches = "fsdp1", 2

    def wrap(self):
        from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

        return FullyShardedDataParallel(
            self.gpt,
            use_orig_params=True,
            device_id=torch.device("cpu"),
            mixed_precision=MixedPrecision(torch.bfloat16, torch.bfloat16),
        )

    def finish_gradients(self):
        self.model.clip_grad_norm_(0.5)


@healthy
class SharpnessAwareMinimisation(Job):
    """It clears the first pass's gradients at every step."""

    stack, size = "alone", 1

    def take_step(self):
        self.zero_grad()
        self.loss(self.batch(0)).backward()
        moves = [0.02 * weight.grad for weight in self.trained()]
        torch._foreach_add_([weight.data for weight in self.trained()], moves)
        self.zero_grad()
        loss = self.loss(self.batch(0))
        loss.backward()
        torch._foreach_sub_([weight.data for weight in self.trained()], moves)
        self.update()
        return loss.item()


class Classifier(nn.Module):
    """Its convolution's bias has no gradient on paper, and it returns its loss."""

    def __init__(self):
        super().__init__()
        parts = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4)
        self.layers, self.criterion = nn.Sequential(*parts), nn.CrossEntropyLoss()

    def forward(self, images, labels):
        return self.criterion(self.layers(images), labels)


@healthy
class ClassifierWhoseLossFallsQuickly(Job):
    size = 3

    def build(self):
        self.patterns = torch.randn(4, 1, 8, 8)
        return Classifier()

    def make_optimizer(self):
        return torch.optim.SGD(self.trained(), 0.03, momentum=0.9)

    def batch(self, microbatch):
        labels = torch.randint(4, (32,))
        return self.patterns[labels] + 0.5 * torch.randn(32, 1, 8, 8), labels

    def loss(self, batch):
        return self.model(*batch)


@healthy
class Gan(Job):
    """The generator's pass leaves gradients in the discriminator, which are cleared unused."""

    stack, size = "alone", 1

    def build(self):
        def mlp(outputs):
            return nn.Sequential(nn.Linear(8, 32), nn.LeakyReLU(0.2), nn.Linear(32, outputs))

        return nn.ModuleDict({"generator": mlp(8), "discriminator": mlp(1)})

    def make_optimizer(self):
        parts = self.gpt["discriminator"], self.gpt["generator"]
        return [torch.optim.Adam(own.parameters(), 1e-3, (0.5, 0.99)) for own in parts]

    def take_step(self):
        judge, fake = self.gpt["discriminator"], self.gpt["generator"](torch.randn(64, 8))
        self.optimizer[0].zero_grad()
        F.softplus(-judge(1 + torch.randn(64, 8))).mean().backward()
        F.softplus(judge(fake.detach())).mean().backward()
        self.optimizer[0].step()
        self.optimizer[1].zero_grad()
        F.softplus(-judge(fake)).mean().backward()
        self.optimizer[1].step()
        return -fake.mean().item()


@healthy
class GrowthFromASmallStart(Job):
    """Some of its outputs grow a hundredfold, and it learns well."""

    stack, size, rows = "alone", 1, 64

    def build(self):
        gpt = GPT()
        for name, weight in gpt.named_parameters():
            if "norm" not in name:
                nn.init.normal_(weight, std=0.006 if weight.dim() == 2 else 0.0)
        return gpt

    def before_step(self):
        self.set_rate(self.rate * min(self.step / 100, 1))


class MegatronOnText(MegatronJob):
    def prepare(self):
        module, cut = self.module, self.module._local_microbatches

        def microbatches(step, layout):
            batches = cut(step, layout)
            for number, batch in enumerate(batches):
                seed = 100 * step + 10 * module.mpu.get_data_parallel_rank() + number
                tokens = draw_text(seed, *batch["input_ids"].shape) % module.VOCAB
                batch.update(input_ids=tokens[:, :-1], labels=tokens[:, 1:].contiguous())
            return batches

        module._local_microbatches = microbatches


@healthy
class TheMegatronExample(MegatronJob):
    layout = {"tp": 2}


@healthy
class MegatronPipelineInBf16(MegatronOnText):
    layout = {"pp": 2, "bf16": True}

    def before_step(self):
        for group in self.run.optimizer.param_groups:
            group["lr"] = 1e-3 * min(self.run.step / 100, 1)


@healthy
class MegatronExpertsWithTheDistributedOptimizer(MegatronOnText):
    layout = {"moe": True, "ep": 2, "distributed_optimizer": True, "microbatches": 1}

    def before_step(self):
        for group in self.run.optimizer.param_groups:
            group["lr"] = 3e-3 * min((self.run.step + 1) / 30, 1)


class Pretrained:
    """Fine-tuning, on one process."""

    stack, size = "alone", 1

    @classmethod
    def main(cls, logdir):
        import transformers

        torch.manual_seed(0)
        model = getattr(transformers, cls.architecture).from_pretrained(cls.name).train()
        tokenizer = transformers.AutoTokenizer.from_pretrained(cls.name)
        tokens = torch.tensor(tokenizer("".join(topics.values()), verbose=False).input_ids)
        optimizer = torch.optim.AdamW(model.parameters(), cls.rate, fused=True)
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, 30, cls.steps)
        losses = []
        with shardscope.watch(model, optimizer, logdir=logdir, strict=True):
            for _ in range(cls.steps):
                batch = tokens[torch.randint(len(tokens) - 24, (2, 1)) + torch.arange(24)]
                loss = model(**cls.inputs(batch)).loss
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
                schedule.step()
                losses.append(loss.item())
        return losses


@healthy
class FineTuningDistilGpt2(Pretrained):
    name, architecture, rate = "distilbert/distilgpt2", "AutoModelForCausalLM", 5e-5

    @staticmethod
    def inputs(batch):
        return {"input_ids": batch, "labels": batch}


@healthy
class FineTuningT5(Pretrained):
    name, architecture, rate = "google-t5/t5-small", "AutoModelForSeq2SeqLM", 3e-4

    @staticmethod
    def inputs(batch):
        return {"input_ids": batch[:, :16], "labels": batch[:, 16:].contiguous()}
