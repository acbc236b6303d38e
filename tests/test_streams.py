"""Eager training on a GPU, whose work is done late and on several streams."""

import threading

import pytest
import torch

import shardscope
from shardscope_hooks import buffers
from shardscope_hooks.buffers import HostCopy
from support.graphs import batches, build, captured, eager_steps, loss_of, side_stream
from support.reference import FORMULAS, assert_matches, read_scalars

KINDS = ["activation", "activation_grad", "weight", "weight_grad", "input", "input_grad"]
KINDS += ["update", "momentum_buffer"]


@pytest.mark.parametrize("slots", [2048, 5])
def test_steps_on_several_streams_are_exact_and_never_synchronise(
    gpu, watch, reports, tmp_path, monkeypatch, slots
):
    monkeypatch.setattr(buffers, "SLOTS", slots)
    (model, optimizer), data = build(gpu), batches(gpu, 2)
    with watch(model, optimizer, kinds=KINDS, stats=list(FORMULAS)), gpu.in_steps():
        for batch in data:
            optimizer.zero_grad(set_to_none=False)
            loss_of(model, batch[0]).backward()
            with side_stream():
                loss_of(model, batch[1]).backward()
            optimizer.step()
    expected = eager_steps(2, inputs=True, state=["momentum_buffer"])
    assert_matches(read_scalars(tmp_path), expected, stats=FORMULAS, noise=1e-6)


def test_scalars_clipping_scaling_and_histograms_need_no_sync_either(gpu, watch, reports):
    (model, optimizer), x = build(gpu), batches(gpu)[0, 0]
    scale = torch.full((), 64.0, device=gpu.where)
    options = {"histograms": "*", "grad_scale": lambda: scale}
    with watch(model, optimizer, **options) as monitor, gpu.in_steps():
        loss = loss_of(model, x)
        monitor.scalar("loss", loss)
        (loss * scale).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    scalars = reports[0].scalars()
    assert scalars["model/loss"] == pytest.approx(loss.item())
    assert scalars["model/weight_grad.unclipped_norm"] == pytest.approx(norm.item() / 64, rel=1e-5)
    assert "activation_grad.underflow_fp16/0" in scalars


def test_pinned_memory_is_reused(simulated, watch):
    (model, optimizer), x = build(), batches()[0, 0]
    with watch(model, optimizer, histograms="*") as monitor:
        for _ in range(40):
            loss_of(model, x).backward()
            optimizer.step()
            monitor.flush()
    assert sum(own.nbytes for own in simulated.host_memory.values()) <= 1 << 19


def test_a_block_is_not_reused_while_its_copy_is_under_way(simulated):
    with torch.cuda.stream(torch.cuda.Stream()):
        HostCopy(torch.ones(3))
    kept = HostCopy(torch.zeros(3))
    simulated.finish([simulated.stream])
    simulated.synchronize()
    assert kept.is_ready() and kept.numpy().tolist() == [0, 0, 0]


def test_a_nan_is_reported_from_a_step_that_never_ends(gpu, watch, tmp_path):
    (model, optimizer), x = build(gpu), batches(gpu)[0, 0]
    with pytest.raises(ArithmeticError), watch(model, optimizer):
        model[1][0].bias.data[0] = torch.nan
        loss_of(model, x)
        raise ArithmeticError
    assert "1.0" in str(shardscope.load(tmp_path).unfinished)


def test_the_simulation_notices_what_a_gpu_would_not_forgive(simulated):
    def from_a_thread():
        with pytest.raises(RuntimeError):
            HostCopy(torch.ones(1))

    with pytest.raises(RuntimeError):
        captured(lambda: simulated.zeros(1))
    with pytest.raises(RuntimeError), simulated.in_steps():
        exec("x.item()", {"__name__": "shardscope.somewhere", "x": torch.ones(1)})
    thread = threading.Thread(target=from_a_thread)
    thread.start()
    thread.join()
    assert [text.split()[1] for text in simulated.violations] == ["allocation", "host", "call"]
    simulated.violations.clear()
