"""torchtitan 0.4's own ``Trainer`` with tiny models, and the same training in one process."""

import titan_4_on_cpu  # noqa: F401, I001

import dataclasses

import torch
import torch.nn.functional as F
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.config import Configurable, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.config.transform import ContextParallelTransform
from torchtitan.distributed import activation_remat
from torchtitan.models import common, deepseek_v3, llama3, qwen3
from torchtitan.models.common.activation import Sigmoid
from torchtitan.models.common.attention import attention, cp_attention
from torchtitan.models.common.moe.moe import MicrobatchWiseLoadBalanceLoss
from torchtitan.trainer import Trainer

import shardscope
from support.attention import ATTENTION, add_attention, causal, products
from support.frameworks import follow_experts, follow_routers
from support.reference import Reference
from support.titan import (
    ADAMW,
    load_shards,
    nudge_router,
    reduce_by_plain_sums,
    resized,
    seeded_model,
)

VOCABULARY, WIDTH, HEADS, KEY_HEADS, HEAD_WIDTH = 32, 16, 4, 2, 4
MICROBATCHES, LENGTH, IGNORED = 4, 32, -100
DOCUMENTS = torch.tensor([0] * 12 + [1] * 20)
POSITIONS = torch.cat([torch.arange(12), torch.arange(20)])
REMAT = {
    "default": activation_remat.DefaultActivationRematConfig(),
    "full": activation_remat.FullActivationRematConfig(),
    "none": None,
}


def microbatch(step, number):
    """Each microbatch has another number of labels, so a mean of means is not the step's loss."""
    generator = torch.Generator().manual_seed(step * MICROBATCHES + number)
    tokens = torch.randint(VOCABULARY, (LENGTH + 1,), generator=generator)
    labels = tokens[1:].clone()
    labels[: 5 * number] = IGNORED
    return TokenizedTrainingMicrobatch(
        input=tokens[:-1],
        labels=labels,
        positions=POSITIONS,
        padding_mask=torch.zeros(LENGTH, dtype=torch.bool),
        loss_token_counts=(labels != IGNORED).sum(),
        routing_token_counts=torch.tensor([LENGTH]),
    )


class NoTokenizer(Configurable):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(Configurable.Config):
        pass

    def __init__(self, config, **unused):
        pass


class Microbatches(BaseDataLoader):
    """The data loader: this data-parallel rank's share of each step's microbatches."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, *, dp_rank, dp_world_size, **unused):
        self.numbers = range(dp_rank, MICROBATCHES, dp_world_size)
        self.step = 0

    def __iter__(self):
        while True:
            self.step += 1
            for number in self.numbers:
                yield microbatch(self.step, number)

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def parallelism_config(case):
    return ParallelismConfig(
        data_parallel_replicate_degree=case.replicas,
        data_parallel_shard_degree=case.fsdp,
        tensor_parallel_degree=case.tp,
        enable_sequence_parallel=case.sequence_parallel,
        context_parallel_degree=case.cp,
        expert_parallel_degree=case.ep,
        pipeline_parallel_degree=case.pp,
        pipeline_parallel_schedule=case.schedule,
        num_pp_microbatches=MICROBATCHES // (case.replicas * case.fsdp),
    )


def model_config(case):
    """torchtitan's "llama3", "deepseek_v3" or "qwen3_moe", made tiny."""
    parallelism = parallelism_config(case)
    sizes = {"dim": WIDTH, "n_heads": HEADS, "n_kv_heads": KEY_HEADS, "n_layers": 2}
    sizes.update(attn_backend="flex", enable_sp=case.sequence_parallel)
    if case.model == "llama3":
        model = llama3.build_model_config("debugmodel", parallelism=parallelism, seq_len=LENGTH)
        rope = common.ComplexRoPE.Config(dim=HEAD_WIDTH, max_context_length=LENGTH)
        layers = llama3.flavors._build_llama3_layers(**sizes, hidden_dim=24, rope=rope)
    elif case.model == "deepseek_v3":
        model = deepseek_v3.build_model_config(
            "debugmodel", parallelism=parallelism, seq_len=LENGTH
        )
        del sizes["n_kv_heads"]
        layers = deepseek_v3.flavors._build_dsv3_layers(
            **sizes,
            n_dense_layers=1,
            q_lora_rank=0,
            kv_lora_rank=8,
            qk_nope_head_dim=HEAD_WIDTH,
            qk_rope_head_dim=HEAD_WIDTH,
            v_head_dim=HEAD_WIDTH,
            mscale=1.0,
            dense_hidden_dim=24,
            moe_hidden_dim=24,
            num_experts=4,
            num_shared_experts=1,
            router_top_k=2,
            router_score_func=Sigmoid.Config(),
            router_route_norm=True,
            aux_loss_coeff=0.01,
            enable_ep=case.ep > 1,
            rope=common.ComplexRoPE.Config(dim=HEAD_WIDTH, max_context_length=LENGTH),
        )
    else:
        model = qwen3.build_model_config("debugmodel_moe", parallelism=parallelism, seq_len=LENGTH)
        layers = qwen3.flavors._build_qwen3_moe_layers(
            **sizes,
            head_dim=HEAD_WIDTH,
            moe_hidden_dim=24,
            num_experts=4,
            top_k=2,
            enable_ep=case.ep > 1,
            rope=common.CosSinRoPE.Config(dim=HEAD_WIDTH, max_context_length=LENGTH),
        )
        for layer in layers:  # Its own balancing loss depends on the number of replicas.
            layer.feed_forward.router.aux_loss = MicrobatchWiseLoadBalanceLoss.Config(coeff=0.01)
    model = dataclasses.replace(resized(model, layers, WIDTH, VOCABULARY), local_compile_regions=[])
    if case.cp > 1:
        for layer in layers:  # Each rank needs whole blocks.
            layer.attention.inner_attention.block_size = 8
        gathering = {attention.FlexInnerAttention: cp_attention.AllGatherKVFlexInnerAttention}
        ContextParallelTransform(inner_attention_map=gathering).transform(model)
    return model


def unsharded_model(case):
    return seeded_model(model_config(dataclasses.replace(case, ep=1, cp=1)))


def logits_within_documents(queries, keys, documents, scale):
    """All logits, from ``[position, head, width]``."""
    logits = products(queries.transpose(0, 1)[None], keys.transpose(0, 1)[None], scale)
    return causal(logits).masked_fill(documents[:, None] != documents, -torch.inf)


def follow_attention(reference):
    for name, module in reference.model.named_modules():

        def note(module, args, kwargs, name=name):
            logits = logits_within_documents(*args[:2], DOCUMENTS, kwargs["scale"])
            add_attention(reference, name, logits)

        if isinstance(module, attention.FlexInnerAttention):
            module.register_forward_pre_hook(note, with_kwargs=True)
    return reference


def train_unsharded(case):
    """The reference's steps, its gradient norms before clipping, its losses and its weights."""
    model = unsharded_model(case)
    # Under the chunked loss the model returns its hidden states, and the loss calls the head.
    model._skip_lm_head = case.chunked_loss
    reference = follow_attention(follow_experts(follow_routers(Reference(model))))
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    options = {
        "attention_metadata": model._get_attention_metadata(POSITIONS),
        "aux_loss_denominators": torch.tensor([MICROBATCHES * LENGTH]),
    }
    norms, losses = {}, {}
    for step in range(1, case.steps + 1):
        optimizer.zero_grad()
        batches = [microbatch(step, number) for number in range(MICROBATCHES)]
        labels = sum(batch.loss_token_counts for batch in batches)
        losses[step] = 0.0
        for batch in batches:
            output = model(batch.input, POSITIONS, **options)
            logits = model.lm_head(output) if case.chunked_loss else output
            loss = F.cross_entropy(logits, batch.labels, reduction="sum") / labels
            loss.backward()
            losses[step] += loss.item()
        norms[step] = float(torch.nn.utils.clip_grad_norm_(model.parameters(), case.max_norm))
        reference.step(optimizer, state=case.state)
        balance_experts(model)
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    return reference.steps, norms, losses, weights


def balance_experts(model):
    for layer in model.layers.values():
        moe = layer.feed_forward
        if getattr(moe, "load_balance_coeff", None) is not None:
            nudge_router(moe, moe.router.tokens_per_expert_E)


def trainer_config(case, folder):
    loss = CrossEntropyLoss.Config(global_vocab_size=VOCABULARY)
    if case.chunked_loss:
        loss = ChunkedLossWrapper.Config(loss_fn=loss, num_chunks=2)
    checkpointer = None
    if case.save_every:
        checkpointer = CheckpointManager.Config(
            interval=case.save_every, last_save_model_only=False, keep_latest_k=0
        )
    return Trainer.Config(
        model=model_config(case),
        dump_folder=str(folder),
        tokenizer=NoTokenizer.Config(),
        dataloader=Microbatches.Config(),
        loss=loss,
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", **ADAMW)]),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=0, min_lr_factor=1.0),
            max_norm=case.max_norm,
        ),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=LENGTH,
            num_tokens_per_train_step=MICROBATCHES * LENGTH,
            max_context_length=LENGTH,
            steps=case.steps,
            mixed_precision_param="float32",
            disable_cuda_graphs=True,
        ),
        parallelism=parallelism_config(case),
        activation_remat=REMAT[case.remat],
        checkpointer=checkpointer,
    )


def sharded_weights(trainer):
    for part in trainer.engine.model_parts:
        yield from part.named_parameters()


def whole_weights(trainer):
    return {name: weight.detach().full_tensor() for name, weight in sharded_weights(trainer)}


def build_trainer(case, folder):
    """A trainer that starts from the reference's weights."""
    initial = unsharded_model(case)
    trainer = trainer_config(case, folder).build()
    load_shards(sharded_weights(trainer), initial)
    reduce_by_plain_sums(trainer.engine.model_parts)
    return trainer


def attend_to_documents(logdir, backend, dtype, has_sinks):
    """One call of an attention module, without a backward pass. Returns the reference's steps."""
    torch.manual_seed(0)
    queries, keys = torch.randn(LENGTH, HEADS, 16), torch.randn(LENGTH, KEY_HEADS, 16)
    queries, keys = queries.to(dtype), keys.to(dtype)
    configs = {
        "sliding": attention.SlidingWindowFlexInnerAttention.Config(window_size=5),
        "varlen": attention.VarlenInnerAttention.Config(),
    }
    module = configs[backend].build()
    options = {"attention_metadata": configs[backend].build_attention_metadata(POSITIONS)}
    if has_sinks:
        options["out_transform"] = lambda output, log_total: output
    given = [queries, keys]

    def kernel(*args, **kwargs):
        """Stands in for the variable-length kernel, which needs a GPU."""
        given[:] = args[:2]
        return (args[0], torch.zeros(HEADS, LENGTH)) if has_sinks else args[0]

    attention._varlen_attn = kernel
    model = torch.nn.ModuleDict({"inner": module})
    with shardscope.watch(model, logdir=logdir, kinds=ATTENTION, strict=True) as monitor:
        module(queries, keys, keys, scale=0.4, enable_gqa=True, **options)
        monitor.step()

    logits = logits_within_documents(*given, DOCUMENTS, 0.4)
    if backend == "sliding":
        is_too_early = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(-5)
        logits = logits.masked_fill(is_too_early, -torch.inf)
    reference = Reference(torch.nn.Module())
    add_attention(reference, "inner", logits)
    reference.end_step()
    return reference.steps
