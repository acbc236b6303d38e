"""The training loop of the recipes that bring no trainer."""

import torch

import shardscope


def train(run, model, optimizers, loss_of_batch, steps, schedulers, max_norm=None):
    run.plant_nan(model)
    with shardscope.watch(model, optimizers, **run.options) as monitor:
        for _ in range(steps):
            loss = loss_of_batch()
            monitor.scalar("loss", loss)
            loss.backward()
            if max_norm is not None:
                torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
            for optimizer in optimizers:
                optimizer.step()
            for scheduler in schedulers:
                scheduler.step()
            model.zero_grad()
            run.end_step()
