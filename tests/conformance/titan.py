"""torchtitan's own ``Trainer`` on a CPU with tiny models, and the same training in one process.

Importing this patches torchtitan for good, so only the ranks' processes import it.
"""

import dataclasses
import sys
import time
from unittest import mock

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor
from torch.nn.attention.flex_attention import create_block_mask
from torchtitan.tools import utils

import shardscope
from shardscope.integrations.torchtitan import watch_trainer
from support.attention import ATTENTION, add_attention, causal, products
from support.frameworks import ALL_KINDS, follow_attention, follow_routers
from support.reference import Reference
from support.titan import (
    ADAMW,
    load_shards,
    no_memory_monitor,
    nudge_router,
    reduce_by_plain_sums,
    resized,
    seeded_model,
)

# torchtitan's other modules copy the device when they are imported. Its trainer also imports
# Hugging Face's ``datasets``, for a data loader that is not used here.
utils.device_type = "cpu"
utils.device_module = torch.cpu
sys.modules["datasets"] = mock.Mock()
sys.modules["datasets.distributed"] = mock.Mock()

from torchtitan.components import metrics  # noqa: E402
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss  # noqa: E402
from torchtitan.components.optimizer import LRSchedulersContainer, default_adamw  # noqa: E402
from torchtitan.config import Configurable, ParallelismConfig, TrainingConfig  # noqa: E402
from torchtitan.distributed.activation_checkpoint import SelectiveAC  # noqa: E402
from torchtitan.models import common, llama3, qwen3  # noqa: E402
from torchtitan.models.common import attention  # noqa: E402
from torchtitan.models.common.attention import ScaledDotProductAttention  # noqa: E402
from torchtitan.models.common.moe import GroupedExperts  # noqa: E402
from torchtitan.trainer import Trainer  # noqa: E402

VOCABULARY, WIDTH, HEADS, KEY_HEADS, HEAD_WIDTH = 32, 16, 4, 2, 4
STEPS, MICROBATCHES, MICROBATCH_SIZE, LENGTH = 3, 4, 2, 16
TOKENS = torch.randint(
    VOCABULARY,
    (STEPS, MICROBATCHES, MICROBATCH_SIZE, LENGTH + 1),
    generator=torch.Generator().manual_seed(0),
)


def experts_in_float32(self, tokens, tokens_per_expert):
    """``GroupedExperts.forward`` without its casts to bfloat16."""
    offsets = torch.cumsum(tokens_per_expert, dim=0, dtype=torch.int32)

    def project(x, weight):
        if isinstance(weight, DTensor):
            weight = weight.to_local()
        return self._grouped_mm(A=x, B_t=weight.transpose(-2, -1), offs=offsets)

    hidden = F.silu(project(tokens, self.w1_EFD)) * project(tokens, self.w3_EFD)
    return project(hidden, self.w2_EDF)


GroupedExperts.forward = experts_in_float32
metrics.build_device_memory_monitor = lambda: no_memory_monitor(metrics.DeviceMemStats)
utils.get_peak_flops = lambda device_name: 1.0
utils.get_local_device = lambda: torch.device("cpu")


class NoTokenizer(Configurable):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(Configurable.Config):
        pass

    def __init__(self, config, **unused):
        pass


class Microbatches(Configurable):
    """The data loader: this data-parallel rank's share of each step's microbatches."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(Configurable.Config):
        pass

    def __init__(self, config, *, dp_rank, dp_world_size, **unused):
        self.tokens = TOKENS[:, dp_rank::dp_world_size].flatten(0, 1)

    def __iter__(self):
        for tokens in self.tokens:
            inputs, positions, labels = split(tokens)
            yield {"input": inputs, "positions": positions}, labels


def split(tokens):
    """A microbatch's inputs, positions and labels."""
    positions = torch.arange(LENGTH).repeat(MICROBATCH_SIZE, 1)
    return tokens[:, :-1].contiguous(), positions, tokens[:, 1:].contiguous()


def model_spec(case):
    """torchtitan's entry for "llama3" or "qwen3_moe", with a tiny model in it."""
    sizes = {"dim": WIDTH, "n_heads": HEADS, "n_kv_heads": KEY_HEADS, "attn_backend": "flex"}
    if case.model == "llama3":
        spec = llama3.model_registry("debugmodel")
        rope = common.ComplexRoPE.Config(dim=HEAD_WIDTH, max_seq_len=LENGTH)
        layers = llama3._build_llama3_layers(**sizes, n_layers=2, hidden_dim=24, rope=rope)
    else:
        spec = qwen3.model_registry("debugmodel_moe")
        layers = qwen3._build_qwen3_moe_layers(
            **sizes,
            n_layers=2,
            head_dim=HEAD_WIDTH,
            moe_hidden_dim=24,
            num_experts=4,
            top_k=2,
            moe_comm_backend="standard",
            rope=common.CosSinRoPE.Config(dim=HEAD_WIDTH, max_seq_len=LENGTH),
        )
    for layer in layers:
        # FlexAttention has no backward pass on a CPU.
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
        if layer.moe is not None and case.pp > 1:
            # Load balancing would count the tokens of the pipeline's shape inference too.
            layer.moe.load_balance_coeff = None
    return dataclasses.replace(spec, model=resized(spec.model, layers, WIDTH, VOCABULARY))


def unsharded_model(case):
    return seeded_model(model_spec(case).model)


def train_unsharded(case):
    """The reference's steps, its gradient norms before clipping, its losses and its weights."""
    model = unsharded_model(case)
    # Under the chunked loss the model returns its hidden states, and the loss calls the head.
    model._skip_lm_head = case.chunked_loss
    reference = follow_attention(follow_routers(Reference(model)))
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    norms, losses = {}, {}
    for step, microbatches in enumerate(TOKENS, start=1):
        optimizer.zero_grad()
        losses[step] = 0.0
        for tokens in microbatches:
            inputs, positions, labels = split(tokens)
            output = model(inputs, positions=positions)
            logits = model.lm_head(output) if case.chunked_loss else output
            loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
            (loss / MICROBATCHES).backward()
            losses[step] += loss.item() / MICROBATCHES
        norms[step] = float(torch.nn.utils.clip_grad_norm_(model.parameters(), case.max_norm))
        reference.step(optimizer, state=case.state)
        balance_experts(model)
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    return reference.steps, norms, losses, weights


def balance_experts(model):
    for layer in model.layers.values():
        if hasattr(layer, "moe") and layer.moe.load_balance_coeff is not None:
            nudge_router(layer.moe, layer.moe.tokens_per_expert_E)


def trainer_config(case, folder):
    parallelism = ParallelismConfig(
        spmd_backend=case.backend,
        data_parallel_replicate_degree=case.replicas,
        data_parallel_shard_degree=case.fsdp,
        tensor_parallel_degree=case.tp,
        expert_parallel_degree=case.ep,
        pipeline_parallel_degree=case.pp,
        pipeline_parallel_schedule=case.schedule,
        pipeline_parallel_microbatch_size=MICROBATCH_SIZE,
    )
    # A pipeline takes all of a rank's microbatches at once. Otherwise they are accumulated.
    local_batch_size = MICROBATCH_SIZE
    if case.pp > 1:
        local_batch_size *= MICROBATCHES // (case.replicas * case.fsdp)
    training = TrainingConfig(
        local_batch_size=local_batch_size,
        global_batch_size=MICROBATCHES * MICROBATCH_SIZE,
        seq_len=LENGTH,
        steps=STEPS,
        max_norm=case.max_norm,
        mixed_precision_param="float32",
        disable_cuda_graphs=True,
    )
    loss = CrossEntropyLoss.Config(global_vocab_size=VOCABULARY)
    if case.chunked_loss:
        loss = ChunkedLossWrapper.Config(loss_fn=loss)
    return Trainer.Config(
        model_spec=model_spec(case),
        dump_folder=str(folder),
        tokenizer=NoTokenizer.Config(),
        dataloader=Microbatches.Config(),
        loss=loss,
        optimizer=default_adamw(**ADAMW),
        lr_scheduler=LRSchedulersContainer.Config(warmup_steps=0, min_lr_factor=1.0),
        training=training,
        parallelism=parallelism,
        activation_checkpoint=SelectiveAC.Config() if case.checkpointing else None,
    )


def sharded_weights(trainer):
    """This rank's weights, by their names in the unsharded model."""
    for part in trainer.model_parts:
        for name, weight in part.named_parameters():
            yield name.replace("_checkpoint_wrapped_module.", ""), weight


def accept_microbatches(schedule):
    """torchtitan passes lists of microbatches, where torch 2.13's schedules take a whole batch."""
    step = schedule.step

    def step_on_microbatches(*, arg_mbs, kwarg_mbs, target_mbs, **options):
        inputs = []
        if arg_mbs is not None:
            inputs.append(torch.cat([args[0] for args in arg_mbs]))
        if target_mbs is not None:
            options["target"] = torch.cat(target_mbs)
        positions = torch.cat([kwargs["positions"] for kwargs in kwarg_mbs])
        return step(*inputs, positions=positions, **options)

    schedule.step = step_on_microbatches


def build_trainer(case, folder):
    """A trainer that starts from the reference's weights."""
    initial = unsharded_model(case)
    trainer = Trainer(trainer_config(case, folder))
    if case.pp > 1:
        accept_microbatches(trainer.pp_schedule)
        # The pipeline infers its shapes by running the model and the loss on uninitialised
        # memory. This fills such memory with NaN, so that measuring it fails every time.
        torch.use_deterministic_algorithms(True)
    load_shards(sharded_weights(trainer), initial)
    reduce_by_plain_sums(trainer.model_parts)
    return trainer


def train_watched(case, folder, logdir):
    """Train on this rank under the one call, and return the final weights of its stages."""
    trainer = build_trainer(case, folder)
    kinds = list(ALL_KINDS)
    if case.state:
        kinds += ["update", *case.state]
    batches = trainer.batch_generator(trainer.dataloader)
    model = trainer.pp_schedule if case.passes_schedule else trainer.model_parts
    with shardscope.watch(model, trainer.optimizers, logdir=logdir, strict=True, kinds=kinds):
        for _ in range(STEPS):
            trainer.step += 1
            trainer.train_step(batches)
    return {name: weight.detach().full_tensor() for name, weight in sharded_weights(trainer)}


def train_under_watch_trainer(case, folder):
    """The same through ``train()``."""
    trainer = build_trainer(case, folder)
    watch_trainer(trainer, strict=True, kinds=ALL_KINDS)
    # Its timeouts need a GPU, and it would sleep at the end.
    with (
        mock.patch("torchtitan.distributed.utils.set_pg_timeouts"),
        mock.patch("torchtitan.trainer.time", wraps=time, sleep=lambda seconds: None),
    ):
        trainer.train()
    return {name: weight.detach().full_tensor() for name, weight in sharded_weights(trainer)}


def attend_to_documents(logdir, backend, has_sinks):
    """One call of an attention module whose kernel has no backward pass on a CPU, or none at all.

    Returns the reference's steps.
    """
    torch.manual_seed(0)
    queries, keys = torch.randn(2, 8, HEADS, 16), torch.randn(2, 8, KEY_HEADS, 16)
    documents = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1], [2, 2, 2, 2, 2, 2, 3, 3]])
    options = {"scale": 0.4, "enable_gqa": True}
    if backend == "flex":
        module = attention.FlexAttention.Config().build()
        options["attention_masks"] = create_block_mask(
            lambda b, h, q, k: (q >= k) & (documents[b, q] == documents[b, k]), 2, None, 8, 8, "cpu"
        )
    else:
        module = attention.VarlenAttention.Config().build()
        ends = torch.tensor([0, 3, 8, 14, 16], dtype=torch.int32)
        options["attention_masks"] = attention.VarlenMetadata(ends, ends, 6, 6)
        attention.varlen_attn = lambda queries, *args, **kwargs: queries
    if has_sinks:
        options["out_transform"] = lambda output, log_total: output

    model = torch.nn.ModuleDict({"inner": module})
    with shardscope.watch(model, logdir=logdir, kinds=ATTENTION, strict=True) as monitor:
        with torch.compiler.set_stance("force_eager"), torch.no_grad():
            module(queries, keys, keys, **options)
        monitor.step()

    if backend == "varlen":
        queries, keys = queries.bfloat16(), keys.bfloat16()
    logits = causal(products(queries.transpose(1, 2), keys.transpose(1, 2), 0.4))
    is_hidden = documents[:, None, :, None] != documents[:, None, None, :]
    reference = Reference(torch.nn.Module())
    add_attention(reference, "inner", logits.masked_fill(is_hidden, -torch.inf))
    reference.end_step()
    return reference.steps
