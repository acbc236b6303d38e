"""torchtitan's ``Trainer``, with the optimizer, schedule and loss of its Llama 3 recipes."""

import dataclasses

import torch

import shardscope
from conformance import titan
from corpus.recording import VOCABULARY
from support.titan import reduce_by_plain_sums, resized

STEPS, ROWS, LENGTH, WIDTH = 1200, 8, 64, 64


def batches(run, source):
    positions = torch.arange(LENGTH).repeat(ROWS, 1)
    while True:
        tokens = run.text(source, ROWS, LENGTH + 1)
        inputs = {"input": tokens[:, :-1].contiguous(), "positions": positions}
        yield inputs, tokens[:, 1:].contiguous()


def with_layers(spec, layers):
    for layer in layers:  # FlexAttention has no backward pass on a CPU.
        layer.attention.inner_attention = titan.ScaledDotProductAttention.Config()
    return dataclasses.replace(spec, model=resized(spec.model, layers, WIDTH, VOCABULARY))


def train(run, source, spec, rate, schedule):
    loss = titan.CrossEntropyLoss.Config(global_vocab_size=VOCABULARY)
    config = titan.Trainer.Config(
        model_spec=spec,
        dump_folder=str(run.scratch / "titan"),
        tokenizer=titan.NoTokenizer.Config(),
        dataloader=titan.Microbatches.Config(),
        loss=titan.ChunkedLossWrapper.Config(loss_fn=loss),
        optimizer=titan.default_adamw(lr=rate),
        lr_scheduler=schedule,
        training=titan.TrainingConfig(
            local_batch_size=ROWS,
            seq_len=LENGTH,
            steps=STEPS,
            mixed_precision_param="float32",
            disable_cuda_graphs=True,
        ),
        parallelism=titan.ParallelismConfig(spmd_backend="partial_dtensor"),
        activation_checkpoint=titan.SelectiveAC.Config(),
    )
    config.debug.seed = 0
    trainer = titan.Trainer(config)
    [model] = trainer.model_parts
    run.plant_nan(model)
    reduce_by_plain_sums([model])
    data = trainer.batch_generator(batches(run, source))
    with shardscope.watch(trainer.model_parts, trainer.optimizers, **run.options):
        for _ in range(STEPS):
            trainer.step += 1
            trainer.train_step(data)
            run.end_step()


def llama3(run):
    rope = titan.common.ComplexRoPE.Config(dim=16, max_seq_len=LENGTH)
    layers = titan.llama3._build_llama3_layers(
        dim=WIDTH, n_heads=4, n_layers=3, hidden_dim=192, rope=rope, attn_backend="flex"
    )
    spec = with_layers(titan.llama3.model_registry("debugmodel"), layers)
    schedule = titan.LRSchedulersContainer.Config(warmup_steps=100, decay_ratio=0.8)
    train(run, "python", spec, 2e-3, schedule)


def qwen3_moe(run):
    layers = titan.qwen3._build_qwen3_moe_layers(
        dim=WIDTH,
        n_heads=4,
        n_kv_heads=2,
        head_dim=16,
        n_layers=2,
        moe_hidden_dim=64,
        num_experts=4,
        top_k=2,
        attn_backend="flex",
        moe_comm_backend="standard",
        rope=titan.common.CosSinRoPE.Config(dim=16, max_seq_len=LENGTH),
    )
    spec = with_layers(titan.qwen3.model_registry("debugmodel_moe"), layers)
    schedule = titan.LRSchedulersContainer.Config(warmup_steps=20, decay_type="cosine")
    train(run, "fortunes", spec, 3e-3, schedule)
