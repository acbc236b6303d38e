"""Silent faults, each planted in an otherwise healthy job, with the one alert that should name it.

They are modelled on public bug reports. No rule has to find those in ``MISSED``.
"""

import copy
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.jobs import Job, MegatronJob, Resumed, add_adapters

FAULTS, MISSED = {}, {}
BOTH, ALL_FOUR = (0, 1), (0, 1, 2, 3)


class Expected(NamedTuple):
    rule: str
    name: str
    ranks: tuple
    words: str
    by_step: int | None
    begins: int
    """The first step that has the fault."""


class Allowed(NamedTuple):
    """What an alert may say of a fault that no rule has to find."""

    rule: str | None
    """The rule whose subject it is. A new rule may find it too."""
    names: str
    """A glob of the tensors that may be blamed."""
    begins: int


def fault(rule, name, ranks, words, by_step=None, begins=1):
    def register(job):
        FAULTS[job.__name__] = job, Expected(rule, name, ranks, words, by_step, begins)
        return job

    return register


def missed(rule, names, begins=1):
    def register(job):
        MISSED[job.__name__] = job, Allowed(rule, names, begins)
        return job

    return register


# Weights that do not learn.


@fault("not_learning", "layers.1.up.weight", BOTH, "is in no optimizer")
class LeftOutOfTheOptimizer(Job):
    max_norm = 1.0

    def make_optimizer(self):
        kept = [weight for name, weight in self.gpt.named_parameters() if "1.up" not in name]
        return torch.optim.AdamW(kept, self.rate)


@fault("not_learning", "positions.weight", BOTH, "(and 29 more weights) has gradients")
class OptimizerBuiltBeforeSharding(Job):
    stack = "fsdp"

    def prepare(self):
        self.early = torch.optim.AdamW(self.gpt.parameters(), self.rate)

    def make_optimizer(self):
        return self.early


@fault("not_learning", "layers.0.qkv.a.weight", BOTH, "never gets a gradient")
class AdaptersCutOffByCheckpointing(Job):
    def prepare(self):
        add_adapters(self.gpt)
        self.gpt.head.requires_grad_(True)
        for layer in self.gpt.layers:
            layer.forward = lambda x, run=layer.forward: checkpoint(run, x, use_reentrant=True)


@fault("not_learning", "layers.1.norm2.weight", BOTH, "never gets a gradient")
class DetachedBranch(Job):
    stack = "tp"

    def prepare(self):
        self.gpt.layers[1].down.register_forward_pre_hook(lambda _, args: args[0].detach())


@fault("not_learning", "layers.1.norm2.weight", BOTH, "no gradient since step 20", begins=21)
class BranchDetachedMidway(Job):
    steps = 80

    def before_step(self):
        if self.step == 21:
            self.gpt.layers[1].down.register_forward_pre_hook(lambda _, args: args[0].detach())


@fault("not_learning", "layers.0.norm1.weight", BOTH, "bfloat16 (bf16) rounds its updates away")
class UpdatesRoundedAway(Job):
    rate = 1e-4

    def prepare(self):
        self.gpt.bfloat16()


@fault("not_learning", "layers.0.norm2.weight", BOTH, "below Adam's eps")
class GradientsBelowEpsilon(Job):
    stack = "fsdp"

    def prepare(self):
        self.gpt.layers[0].act.register_forward_hook(self.shrink_gradient)

    @staticmethod
    def shrink_gradient(module, args, output):
        output.register_hook(lambda gradient: gradient * 1e-8)


@fault("not_learning", "layers.0.up.weight", (1,), "something overwrites it")
class OneShardOverwritten(Job):
    stack = "tp"

    def update(self):
        weight = self.gpt.layers[0].up.weight
        before = weight.detach().clone()
        super().update()
        if self.rank == 1:
            weight.data.copy_(before)


@fault("not_learning", "embedding.word_embeddings.weight", BOTH, "updates a stale copy")
class MasterWeightsNeverCopiedBack(MegatronJob):
    layout = {"tp": 2, "bf16": True}

    def prepare(self):
        [part] = self.run.optimizer.chained_optimizers
        part._copy_main_params_to_model_params = lambda: None


@fault("not_learning", "positions.weight", BOTH, "it is all zeros", by_step=60, begins=11)
class AllLabelsMasked(Job):
    stack, steps = "fsdp", 65

    def backward(self, loss):
        super().backward(loss * (self.step <= 10))


# Faults of the loop.


@fault("recompute_differs", "layers.1.up", BOTH, "recomputes", by_step=2)
class DropoutDrawnAnewInRecomputation(Job):
    stack, dropout, microbatches = "tp", 0.2, 2

    def prepare(self):
        layer, settings = self.gpt.layers[1], {"use_reentrant": False, "preserve_rng_state": False}
        layer.forward = lambda x, run=layer.forward: checkpoint(run, x, **settings)


@fault("stale_autocast", "layers.0.qkv.weight", BOTH, "before the latest update", by_step=3)
class AutocastAroundTheLoop(Job):
    def train(self, logdir, until):
        with torch.autocast("cpu"):
            return super().train(logdir, until)


@fault("left_in_eval", "layers.0.act.1", (1,), "now trained in eval mode", by_step=13, begins=11)
class OneRankValidatesAndStaysInEval(Job):
    stack = "fsdp"

    def prepare(self):
        self.gpt.layers[0].act = nn.Sequential(nn.GELU(), nn.Dropout(0.1))

    def before_step(self):
        if (self.rank, self.step) == (1, 11):
            self.model.eval()


# Ranks that are identical.


@fault("identical_ranks", "positions", BOTH, "sees the same data", by_step=5)
class NoDistributedSampler(Job):
    dropout = 0.1

    def replica(self):
        return 0


@fault("identical_ranks", "positions", (0, 2), "2 of the 3 data-parallel replicas")
class SamplerGivenTheLocalRank(Job):
    stack, size = "fsdp", 3

    def replica(self):
        return self.rank % 2


@fault("identical_ranks", "layers.0.qkv.weight", BOTH, "tensor-parallel shards", by_step=1)
class ShardsDrawnFromOneSeed(Job):
    stack = "tp"

    def prepare(self):
        for layer in self.gpt.layers:
            for linear in (layer.qkv, layer.proj, layer.up, layer.down):
                nn.init.normal_(linear.weight, std=0.1)
                nn.init.zeros_(linear.bias)


@fault("identical_ranks", "positions.weight", BOTH, "data-parallel shards", by_step=1)
class ShardsInitialisedAfterSharding(Job):
    stack = "fsdp"

    def make_optimizer(self):
        for weight in self.model.parameters():
            if weight.dim() == 2:
                nn.init.normal_(weight.detach().to_local(), std=0.1)
        return super().make_optimizer()


@fault("identical_ranks", "decoder.layers.3.mlp.linear_fc1.weight", BOTH, "are copies")
class MegatronShardsFromOneSeed(MegatronJob):
    layout = {"tp": 2}

    def prepare(self):
        torch.manual_seed(0)
        nn.init.normal_(self.weight("linear_fc1.weight"), std=0.1)


@fault("identical_ranks", "embedding.word_embeddings", ALL_FOUR, "sees the same data")
class MegatronReplicasReadTheSameBatches(MegatronJob):
    size, layout = 4, {"pp": 2}

    def prepare(self):
        self.module.mpu.get_data_parallel_rank = lambda *args, **kwargs: 0


# Wrong gradients.


@fault("gradient_mismatch", "positions.weight", BOTH, "is never cleared", by_step=3)
class NoZeroGrad(Job):
    max_norm = 1.0

    def zero_grad(self):
        pass


@fault("gradient_mismatch", "positions.weight", (1,), "is never cleared")
class NoZeroGradOnOneRank(Job):
    size = 3

    def zero_grad(self):
        if self.rank != 1:
            super().zero_grad()


@fault("gradient_mismatch", "positions.weight", BOTH, "loses a microbatch")
class ZeroGradInsideTheLoop(Job):
    stack, microbatches = "fsdp", 3

    def backward(self, loss):
        self.zero_grad()
        loss.backward()


@fault("gradient_mismatch", "positions.weight", BOTH, "cleared before the optimizer's step")
class ZeroGradJustBeforeTheStep(Job):
    def finish_gradients(self):
        self.optimizer.zero_grad(set_to_none=False)


@fault("gradient_mismatch", "layers.1.norm1.weight", BOTH, "is 2 times what")
class ReplicatedGradientSummed(Job):
    stack = "tp"

    def finish_gradients(self):
        dist.all_reduce(self.gpt.layers[1].norm1.weight.grad, group=self.tp)


@fault("gradient_mismatch", "layers.0.down.weight", (0, 1, 2), "is 0.333 times what")
class GradientDividedTwice(Job):
    stack, size, microbatches = "fsdp", 3, 2

    def finish_gradients(self):
        self.gpt.layers[0].down.weight.grad.div_(3)


@fault("gradient_mismatch", "layers.1.up.weight", (1,), "is 4 times what")
class GradientScaledInFlatParameter(Job):
    stack = "fsdp1"

    def finish_gradients(self):
        gradient = self.gpt.layers[1].up.weight.grad
        if gradient is not None:
            gradient.mul_(4)


@fault("gradient_mismatch", "head.weight", BOTH, "it leaves out head.weight (and 1 more weight)")
class ClippingLeavesOutTheHead(Job):
    def finish_gradients(self):
        nn.utils.clip_grad_norm_(self.trained()[:-2], 0.5)


@fault("gradient_mismatch", "", BOTH, "covers only this rank's shards")
class ClippingByEachRanksOwnNorm(Job):
    stack, max_norm = "tp", 100.0


@fault("gradient_mismatch", "", BOTH, "covers only this rank's shards")
class ClippingFlatShardsWithTorchsFunction(Job):
    stack, max_norm = "fsdp1", 0.1


@fault("gradient_mismatch", "", BOTH, "before the loss scale was undone")
class ClippingBeforeUnscaling(Job):
    max_norm = 1e9

    def prepare(self):
        self.scaler = torch.amp.GradScaler("cpu", init_scale=1024)

    def backward(self, loss):
        self.scaler.scale(loss).backward()

    def update(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()


@fault("gradient_mismatch", "embedding.word_embeddings.weight", BOTH, "is never cleared")
class MegatronBufferNeverCleared(MegatronJob):
    layout = {"tp": 2}

    def prepare(self):
        self.chunk.zero_grad_buffer = lambda: None


@fault("gradient_mismatch", "embedding.word_embeddings.weight", BOTH, "loses a microbatch")
class MegatronKeepsOnlyTheLastMicrobatch(MegatronJob):
    layout = {"distributed_optimizer": True}

    def prepare(self):
        [buffer] = self.chunk.buffers
        self.chunk.module.decoder.register_forward_hook(lambda *_: buffer.reset())


@fault(
    "gradient_mismatch",
    "decoder.layers.0.mlp.experts.local_experts.0.linear_fc1.weight",
    (0,),
    "is 2 times what",
)
class MegatronExpertGradientsNotAveraged(MegatronJob):
    layout = {"moe": True, "ep": 2}

    def prepare(self):
        for buffer in self.chunk.expert_parallel_buffers:
            for bucket in buffer.buckets:
                bucket.gradient_scaling_factor = 1.0


@fault("gradient_mismatch", "decoder.layers.3.mlp.linear_fc2.weight", BOTH, "it leaves out")
class MegatronNormLeavesOutAWeight(MegatronJob):
    layout = {"tp": 2, "sequence_parallel": True}

    def prepare(self):
        self.weight("linear_fc2.weight").shared = True


# Bad resumes.


@fault("resume", "positions.weight", BOTH, "optimizer's state was empty", by_step=21, begins=21)
class MomentsLost(Resumed):
    stack = "fsdp"

    def load_state(self, state):
        pass


@fault("resume", "layers.0.up.weight", (1,), "optimizer's state was empty", begins=21)
class MomentsOfOneShardLost(Resumed):
    stack = "tp"

    def load_state(self, state):
        if self.rank == 1:
            del state["layers.0.up.weight"]
        super().load_state(state)


@fault(
    "resume", "layers.1.down.weight", BOTH, "back at its values of step 1", by_step=21, begins=21
)
class OneWeightNotLoaded(Resumed):
    def load_weights(self, weights):
        del weights["layers.1.down.weight"]
        super().load_weights(weights)


@fault("resume", "layers.0.proj.weight", BOTH, "does not continue the stored run", begins=21)
class WeightConvertedWrongly(Resumed):
    stack, stopped_at = "tp", 25

    def load_weights(self, weights):
        weights["layers.0.proj.weight"] *= 100
        super().load_weights(weights)


@fault("resume", "embedding.word_embeddings.weight", BOTH, "optimizer's state was empty", begins=11)
class MegatronResumedWithoutItsOptimizer(MegatronJob):
    layout = {"distributed_optimizer": True}

    @classmethod
    def main(cls, logdir):
        first = cls()
        first.train(logdir, 10)
        weights = copy.deepcopy([weight.data for weight in first.chunk.parameters()])
        second = cls()
        for weight, values in zip(second.chunk.parameters(), weights, strict=True):
            weight.data.copy_(values)
        second.run.step = 10
        return second.train(logdir, cls.steps)


# Slow divergence.


@fault("trend", "layers.1.act", BOTH, "has been growing since step", by_step=130, begins=31)
class ThousandfoldInAHundredSteps(Job):
    steps, rate = 140, 1e-4

    def prepare(self):
        self.scale_output("layers.1.act", lambda: 1000 ** (max(self.step - 30, 0) / 100))


@fault("trend", "layers.0.up.weight", BOTH, "has been shrinking since step", begins=21)
class LayerDecaysToNothing(Job):
    stack, steps, rate = "fsdp", 120, 1e-6

    def before_step(self):
        if self.step > 20:
            for weight in self.gpt.layers[0].up.parameters():
                weight.detach().mul_(0.92)


@fault("trend", "layers.0.act", BOTH, "all zeros since step 20", begins=20)
class UnitsDie(Job):
    stack = "tp"

    def prepare(self):
        self.gpt.layers[0].act = nn.ReLU()
        self.gpt.layers[0].act.register_forward_pre_hook(
            lambda _, args: args[0] - 100 * (self.step >= 20)
        )


@fault("trend", "decoder.layers.3.mlp.linear_fc2.weight", (1,), "has been growing", begins=12)
class MegatronWeightRunsAway(MegatronJob):
    layout, steps = {"pp": 2}, 70

    def before_step(self):
        if self.rank == 1 and self.run.step > 10:
            self.weight("linear_fc2.weight").data.mul_(1.12)


# One rank that is wrong.


@fault("rank_outlier", "tokens", (2,), "on rank 2 (host ", by_step=5)
class OneReplicasInputsAreUnnormalised(Job):
    size = 4

    def prepare(self):
        self.scale_output("tokens", lambda: 10 if self.rank == 2 else 1)


@fault("rank_outlier", "(root)", (1,), "times as large as on its peers", by_step=15, begins=15)
class OneMachinesGradientsGoWrongForOneStep(Job):
    stack, size = "fsdp", 3

    def backward(self, loss):
        super().backward(loss * (10 if (self.rank, self.step) == (1, 15) else 1))


@fault("rank_outlier", "layers.1.act", (3,), "With two replicas", begins=13)
class OneMachineComputesTooLittle(Job):
    stack, size = "tp", 4

    def prepare(self):
        self.scale_output("layers.1.act", lambda: 0.1 if self.rank == 3 and self.step > 12 else 1)


@fault("rank_outlier", "decoder.layers.3.pre_mlp_layernorm", (3,), "on rank 3 (host ")
class MegatronRankComputesWrongly(MegatronJob):
    size, layout = 4, {"pp": 2}

    def prepare(self):
        norm = self.chunk.module.decoder.layers[1].pre_mlp_layernorm
        if self.rank == 3:
            norm.forward = lambda x, forward=norm.forward: 10 * forward(x)


# What no rule has to find.


@missed("gradient_mismatch", "*")
class AllGradientsScaledAlike(Job):
    """Clipping by hand looks the same."""

    def finish_gradients(self):
        for weight in self.trained():
            weight.grad.mul_(2)


@missed("not_learning", "layers.1*")
class LayerNeverCalled(Job):
    """So is an idle expert, or the head of another task."""

    def prepare(self):
        self.gpt.layers[1].forward = lambda x: x


@missed("not_learning", "*")
class RateStuckAtZero(Job):
    """A warm-up may stay there for any time, and a zero rate may be how a part is frozen."""

    rate = 0.0


@missed("resume", "layers.0.up.weight", begins=21)
class ShardsSwappedOnResume(Resumed):
    """Statistics do not depend on the elements' order."""

    def load_weights(self, weights):
        weights["layers.0.up.weight"] = weights["layers.0.up.weight"].roll(64, 0)
        super().load_weights(weights)


@missed(None, "")
class TextReadBackwards(Job):
    """The model is given another task, and learns that soundly."""

    def loss(self, batch):
        return super().loss(batch.flip(1))
