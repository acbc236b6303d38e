"""OLMo-core's own ``Trainer`` with a tiny OLMo 2, and the same training in one process."""

import os

import torch
import torch.distributed as dist
from olmo_core import optim, train
from olmo_core.data import DataCollator
from olmo_core.data.data_loader import TextDataLoaderBase
from olmo_core.data.utils import get_labels
from olmo_core.distributed.parallel import PipelineScheduleType
from olmo_core.nn.transformer import TransformerConfig
from olmo_core.train import train_module
from olmo_core.train.callbacks import CheckpointerCallback
from one_process import Expected, fill_by_name, set_launcher_variables, whole_weights
from torch.distributed.tensor import DTensor, distribute_tensor

from support.frameworks import follow_attention
from support.reference import Reference

VOCABULARY, MICROBATCHES, ROWS, LENGTH = 32, 4, 2, 8
MAX_NORM, Z_LOSS = 0.1, 1e-3
# A large epsilon keeps Adam from blowing up the rounding errors of gradients near zero.
ADAMW = {"lr": 3e-3, "betas": (0.9, 0.95), "eps": 1e-4, "weight_decay": 0.1}


def tokens_of(step):
    """A step's tokens, by microbatch, sequence and position."""
    generator = torch.Generator().manual_seed(step)
    return torch.randint(VOCABULARY, (MICROBATCHES, ROWS, LENGTH), generator=generator)


class Batches(TextDataLoaderBase):
    total_batches = 1000

    def state_dict(self):
        return {"batches_processed": self.batches_processed}

    def load_state_dict(self, state):
        self.batches_processed = state["batches_processed"]

    def reshuffle(self, epoch=None, **unused):
        self._epoch = epoch

    def get_mock_batch(self):
        """The trainer runs this batch forward and backward before its first step."""
        return self._batch(0)

    def _iter_batches(self):
        return map(self._batch, range(self.batches_processed + 1, self.total_batches + 1))

    def _batch(self, step):
        return {"input_ids": tokens_of(step)[self.dp_rank :: self.dp_world_size].flatten(0, 1)}


class OwnOptimizer:
    """Is no ``torch.optim`` optimizer, like ``OLMoDDPOptimizer``."""

    def __init__(self, optimizer):
        self.step, self.zero_grad = optimizer.step, optimizer.zero_grad


def new_model(layers=2):
    config = TransformerConfig.llama_like(
        d_model=16,
        vocab_size=VOCABULARY,
        n_layers=layers,
        n_heads=4,
        hidden_size_multiple_of=8,
        block_name="reordered_norm",
        qk_norm=True,
    )
    return config.build()


def unsharded_model():
    model = new_model()
    fill_by_name(model.named_parameters())
    return model


def train_unsharded(case):
    """The reference, and its cross-entropy at each step."""
    model = unsharded_model()
    reference = follow_attention(Reference(model))
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    # Each replica's model is told to divide the loss by that replica's number of labels.
    labels = MICROBATCHES * ROWS * (LENGTH - 1) / case.replicas
    options = {"loss_reduction": "sum", "z_loss_multiplier": Z_LOSS, "return_logits": False}
    norms, losses = {}, {}
    for step in range(1, case.steps + 1):
        optimizer.zero_grad()
        losses[step] = 0.0
        for tokens in tokens_of(step):
            targets = get_labels({"input_ids": tokens})
            output = model(tokens, labels=targets, loss_div_factor=labels, **options)
            (output.loss / case.replicas).backward()
            losses[step] += output.ce_loss.item() / case.replicas
        norms[step] = float(torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM))
        assert norms[step] > 2 * MAX_NORM, "clipping has to make a clear difference"
        reference.step(optimizer)
    for tensors in reference.steps.values():  # The reference numbers the fields of a named tuple.
        for module in ("(root)", "lm_head"):
            for number, field in ((2, "ce_loss"), (3, "z_loss")):
                values = tensors.pop(("activation", f"{module}:{number}"))
                tensors["activation", f"{module}:{field}"] = values
    return Expected(reference.steps, whole_weights(model), norms), losses


def build_module(case):
    """A train module that starts from the reference's weights."""
    set_launcher_variables()
    os.environ["OLMO_SHARED_FS"] = "1"
    optimizer = optim.SkipStepAdamWConfig if case.skips_steps else optim.AdamWConfig
    config = train_module.TransformerTrainModuleConfig(
        rank_microbatch_size=ROWS * LENGTH,
        max_sequence_length=LENGTH,
        optim=optimizer(**ADAMW),
        max_grad_norm=MAX_NORM,
        z_loss_multiplier=Z_LOSS,
        dp_config=train_module.TransformerDataParallelConfig(name=case.data_parallel),
    )
    if case.data_parallel == "hsdp":
        config.dp_config.num_replicas = 2
    if case.tp > 1:
        config.tp_config = train_module.TransformerTensorParallelConfig(degree=case.tp)
    if case.cp > 1:
        config.cp_config = train_module.TransformerContextParallelConfig.ulysses(degree=case.cp)
    if case.pp > 1:
        config.pp_config = train_module.TransformerPipelineParallelConfig(
            degree=case.pp,
            schedule=PipelineScheduleType.custom_interleaved_1F1B,
            use_custom_stage_implementation=True,
        )
        return config.build(new_model(layers=2 * case.pp), torch.device("cpu"))
    module = config.build(new_model(), torch.device("cpu"))
    initial = dict(unsharded_model().named_parameters())
    with torch.no_grad():
        for name, weight in module.model.named_parameters():
            values = initial[name]
            if isinstance(weight, DTensor):
                values = distribute_tensor(values, weight.device_mesh, weight.placements)
            weight.copy_(values)
    return module


def trainer_config(case, folder):
    config = train.TrainerConfig(
        save_folder=str(folder),
        device="cpu",
        max_duration=train.Duration.steps(case.steps),
        no_checkpoints=not case.save_every,
    )
    # With steps this short, an asynchronous save can hang the trainer's own reduction of metrics.
    checkpointer = CheckpointerCallback(
        save_interval=case.save_every or None,
        pre_train_checkpoint=case.saves_at_start,
        save_async=False,
    )
    return config.with_callback("checkpointer", checkpointer)


def build_trainer(case, config):
    module = build_module(case)
    batches = Batches(
        collator=DataCollator(0),
        work_dir=config.work_dir or config.save_folder,
        global_batch_size=MICROBATCHES * ROWS * LENGTH,
        dp_world_size=case.replicas,
        dp_rank=dist.get_rank(module.dp_process_group),
        fs_local_rank=dist.get_rank(),
    )
    return config.build(module, batches)
