"""Real megatron-core, under every layout, gives the one-process numbers."""

import dataclasses
import functools
import math
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardscope
from shardscope.cli import main
from support.attention import assert_same_loads, assert_same_members
from support.frameworks import ALL_KINDS, follow_attention, follow_routers
from support.reference import FORMULAS, Reference, assert_matches, read_scalars

STEPS = 2
MODEL_FIELDS = [
    "gated_mlp",
    "gqa",
    "moe",
    "rope",
    "qk_layernorm",
    "tied_embeddings",
    "bf16",
    "fp16",
]
MODEL_FIELDS += ["initial_loss_scale", "idle_expert"]
EXTRA_KINDS = ["input", "input_grad", "update", "exp_avg", "exp_avg_sq"]


def build(idle_expert=False, **fields):
    import megatron_gpt  # Only ever in the ranks: it patches torch.

    run = megatron_gpt.build(megatron_gpt.Layout(**fields))
    for layer in run.model[0].module.decoder.layers if idle_expert else ():
        gating, penalty = layer.mlp.router.gating, torch.tensor([0, 0, -100, 0])
        layer.mlp.router.gating = lambda x, gating=gating, penalty=penalty: gating(x) + penalty
    return run


def unsharded(steps, extras, attention=False, **fields):
    run = build(**fields)
    gpt = run.model[0].module
    expected = Reference(getattr(gpt, "module", gpt), inputs=extras)
    follow_routers(follow_attention(expected) if attention else expected)
    parameters = dict(expected.model.named_parameters())
    for _ in range(steps):
        run.forward_backward()
        expected.weights(lambda parameter: parameter.main_grad)
        scale = float(run.optimizer.get_loss_scale())
        before = {name: parameter.double().clone() for name, parameter in parameters.items()}
        run.optimizer.step()
        run.step += 1
        for name, parameter in parameters.items() if extras else ():
            expected.add("update", name, parameter.double() - before[name])
            for key in ("exp_avg", "exp_avg_sq"):
                expected.add(key, name, run.optimizer.chained_optimizers[0].state[parameter][key])
        expected.end_step({"activation_grad": scale, "weight_grad": scale})
    return expected.steps


def watched(logdir, steps=STEPS, options=None, **fields):
    run, norms = build(**fields), []
    with shardscope.watch(run.model, run.optimizer, logdir=logdir, **options or {}) as monitor:
        for _ in range(steps):
            run.train_step()
            norms.append(run.grad_norm)
    weights = [p.detach() for chunk in run.model for p in chunk.parameters()]
    return norms, monitor.explain(), weights


@pytest.fixture(scope="module")
def expected(megatron_ranks):
    @functools.cache
    def compute(steps, extras, attention, fields):
        return megatron_ranks(1, unsharded, steps, extras, attention, **dict(fields))[0].value

    def for_layout(size, fields, steps=STEPS, extras=False, attention=False):
        replicas = size // (fields.get("tp", 1) * fields.get("pp", 1) * fields.get("cp", 1))
        same = {key: value for key, value in fields.items() if key in MODEL_FIELDS}
        same["microbatches"] = fields.get("microbatches", 2) * replicas
        if fields.get("cp", 1) > 1:
            same["gathered_attention"] = True
        return compute(steps, extras, attention, tuple(sorted(same.items())))

    return for_layout


def is_partial_expert_output(kind, name):
    return kind == "activation" and re.search(r"experts(\.\d+(\.linear_fc2)?)?$", name)


SP = {"sequence_parallel": True}
DISTRIBUTED = {"distributed_optimizer": True}
LAYOUTS = [
    (1, {}),
    (2, {"tp": 2}),
    (4, {"tp": 4}),
    (4, {"tp": 2}),
    (2, {"tp": 2, **SP}),
    (2, {"tp": 2, **SP, "rope": True, "gqa": True, "gated_mlp": True, "qk_layernorm": True}),
    (2, {"pp": 2}),
    (4, {"pp": 4, "tied_embeddings": False, "rope": True}),
    (2, {"pp": 2, "first_stage_layers": 1}),
    (2, {"pp": 2, "vpp": 2, "rope": True}),
    (4, {"pp": 2, "order": "tp-cp-ep-pp-dp"}),
    (2, {"cp": 2}),
    (4, {"cp": 2, "tp": 2, "rope": True}),
    (2, {**DISTRIBUTED, "overlap_grad_reduce": True}),
    (4, {**DISTRIBUTED, "optimizer_instances": 2}),
    (4, {**DISTRIBUTED, "cp": 2, "per_token_loss": True}),
    (4, {"pp": 2, "per_token_loss": True}),
    (2, {"tp": 2, "recompute": True}),
    (2, {"tp": 2, **SP, "selective_recompute": True}),
    (4, {"moe": True, "ep": 2, **DISTRIBUTED}),
    (4, {"moe": True, "ep": 2, "tp": 2, **SP}),
    (4, {"moe": True, "ep": 2, "tp": 2, "expert_tp": 1, **SP, **DISTRIBUTED}),
    (4, {"moe": True, "ep": 2, "expert_tp": 2}),
    (4, {"moe": True, "ep": 2, "expert_tp": 2, "dispatcher": "alltoall"}),
    (4, {"moe": True, "ep": 2, "tp": 2, **SP, "dispatcher": "alltoall", "recompute": True}),
    (4, {"moe": True, "ep": 2, "pp": 2}),
    (4, {"moe": True, "ep": 4, "idle_expert": True}),
    (8, {"tp": 2, "pp": 2, "vpp": 2, **SP, **DISTRIBUTED}),
]


@pytest.mark.parametrize(("size", "fields"), LAYOUTS, ids=str)
def test_every_row_equals_the_one_process_value(megatron_ranks, expected, tmp_path, size, fields):
    outcomes = megatron_ranks(size, watched, tmp_path, options={"kinds": ALL_KINDS}, **fields)
    logged, reference = read_scalars(tmp_path), expected(size, fields, attention=True)
    partial = fields.get("moe") and fields.get("expert_tp", fields.get("tp", 1)) > 1

    def is_left_out(kind, name):
        is_unseen = kind == "expert_output" and "dispatcher" not in fields
        return partial and (is_unseen or is_partial_expert_output(kind, name))

    assert_matches(logged, reference, without=is_left_out, noise=1e-7)
    assert_same_loads(tmp_path, reference)
    assert_same_members(tmp_path, reference, is_left_out)
    norms, explanation, _ = outcomes[0].value
    assert [step["model/weight_grad.norm"] for step in logged.values()] == pytest.approx(
        norms, rel=1e-5
    )
    warnings = [text for outcome in outcomes for text in outcome.warnings]
    assert len(warnings) == bool(partial) + bool(is_left_out("expert_output", "")), warnings
    assert ("left out: it is a partial sum" in explanation) == bool(partial)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bf16", 2**-4), ("fp16", 2**-7)])
def test_low_precision_is_held_to_its_type(megatron_ranks, expected, tmp_path, dtype, tolerance):
    """Eight units in the last place, of errors that four layers have added up."""
    fields = {"tp": 2, dtype: True, **DISTRIBUTED}
    norms = megatron_ranks(4, watched, tmp_path, steps=1, **fields)[0].value[0]
    logged = read_scalars(tmp_path)
    assert_matches(logged, expected(4, fields, steps=1), tolerance=tolerance)
    assert logged[1]["model/weight_grad.norm"] == pytest.approx(norms[0], rel=1e-5)


def with_a_nan_at_one_token(logdir, **fields):
    """The second microbatch's sample 1 gets a NaN at position 17, in the last stage."""
    import megatron_gpt

    run, calls = build(**fields), []
    stage, shard = divmod(dist.get_rank(), 2)

    def spoil(module, args, output):
        calls.append(1)
        if len(calls) == 2 and (stage, shard) == (1, 1):
            output = output.clone()
            output[17 - len(output), 1, 5] = math.nan
        return output

    run.model[0].module.decoder.layers[0].pre_mlp_layernorm.register_forward_hook(spoil)
    with shardscope.watch(run.model, run.optimizer, logdir=logdir, keep_inputs=True, strict=True):
        run.train_step()
    return megatron_gpt._local_microbatches(0, run.layout)[1]["input_ids"]


def test_a_nan_in_a_sequence_shard_of_a_later_stage_leads_to_its_token(
    megatron_ranks, tmp_path, capsys
):
    ids = megatron_ranks(4, with_a_nan_at_one_token, tmp_path, tp=2, pp=2, **SP)[0].value
    run, half = shardscope.load(tmp_path), ids.shape[1] // 2
    alert = run.alerts[0]
    assert (alert.name, alert.ranks) == ("decoder.layers.2.pre_mlp_layernorm", (3,))
    assert (alert.position, alert.global_position) == ((17 - half, 1, 5), (17, 1, 5))
    assert run.inputs(alert)["input_ids"].tolist() == ids.tolist()
    main(["report", str(tmp_path)])
    assert f"{ids[1, 16]} >{ids[1, 17]}< {ids[1, 18]}" in capsys.readouterr().out


def test_a_step_skipped_for_overflow_is_logged_and_noted(megatron_ranks, tmp_path):
    fields = {"pp": 2, "fp16": True, "initial_loss_scale": 2**22}
    outcome = megatron_ranks(2, watched, tmp_path, steps=8, **fields)[0]
    norms, logged = outcome.value[0], read_scalars(tmp_path)
    assert norms[0] is None and norms[-1] is not None
    for norm, step in zip(norms, logged.values(), strict=True):
        total = torch.tensor(step["model/weight_grad.norm"])
        assert not total.isfinite() if norm is None else total == pytest.approx(norm, rel=1e-5)
    [alert] = shardscope.load(tmp_path).alerts
    assert alert.handled and "loss scaler" in alert.message and not outcome.warnings


def test_every_kind_and_statistic_equals_the_one_process_value(megatron_ranks, expected, tmp_path):
    fields = {"tp": 2, "pp": 2, **DISTRIBUTED}
    kinds = ["activation", "activation_grad", "weight", "weight_grad", *EXTRA_KINDS]
    stats = [stat for stat in FORMULAS if stat != "zero_fraction"]  # Noise can round to zero.
    options = {"kinds": kinds, "stats": stats, "strict": True}
    megatron_ranks(8, watched, tmp_path, options=options, **fields)
    reference = expected(8, fields, extras=True)
    assert_matches(read_scalars(tmp_path), reference, stats=stats, tolerance=1e-3)


def unwatched(**fields):
    run = build(**fields)
    for _ in range(STEPS):
        run.train_step()
    return [p.detach() for chunk in run.model for p in chunk.parameters()]


def test_trained_weights_are_bitwise_the_same_without_the_monitor(megatron_ranks, tmp_path):
    fields = {"tp": 2, "pp": 2, **SP, "recompute": True, "moe": True}
    bare = megatron_ranks(4, unwatched, **fields)
    outcomes = megatron_ranks(4, watched, tmp_path, options={"kinds": ALL_KINDS}, **fields)
    for one, other in zip(outcomes, bare, strict=True):
        torch.testing.assert_close(one.value[2], other.value, rtol=0, atol=0)


def test_runs_with_different_layouts_compare_as_the_same(megatron_ranks, tmp_path, capsys):
    model = {"steps": 4, "rope": True, "qk_layernorm": True, "options": {"kinds": ALL_KINDS}}
    megatron_ranks(1, watched, tmp_path / "one", **model)
    megatron_ranks(8, watched, tmp_path / "many", tp=2, pp=2, **SP, **DISTRIBUTED, **model)
    assert main(["compare", str(tmp_path / "one"), str(tmp_path / "many")]) == 0, (
        capsys.readouterr()
    )


def test_healthy_steps_raise_no_alert(megatron_ranks, tmp_path):
    outcome = megatron_ranks(2, watched, tmp_path, steps=200, tp=2, microbatches=1)[0]
    assert len(shardscope.load(tmp_path).steps) == 200 and not outcome.warnings


def misuse(logdir):
    run, errors = build(pp=2, vpp=2), []
    for model, group in [
        (run.model, shardscope.ProcessGroup(tp_degree=2)),
        (run.model[::-1], None),
        (run.model[0], None),
        ([run.model[0]] * 2 if dist.get_rank() else run.model, None),
    ]:
        with pytest.raises(ValueError) as error:
            shardscope.watch(model, run.optimizer, logdir=logdir, group=group)
        errors.append(str(error.value))
    return errors


def test_contradictions_raise_on_every_rank_with_both_descriptions(megatron_ranks, tmp_path):
    for outcome in megatron_ranks(2, misuse, tmp_path):
        group, *chunks = outcome.value
        assert "tp=2" in group and "pp=2" in group
        assert all("do not form a pipeline" in error for error in chunks)
        assert "[1, 0]" in chunks[0] and "2 chunks with vp_stage 0 to 1" in chunks[0]


def without_optimizer(logdir):
    run = build(**DISTRIBUTED)
    with shardscope.watch(run.model, logdir=logdir) as monitor:
        run.forward_backward()
        monitor.step()


def test_unreduced_parts_of_the_gradient_buffer_are_never_logged(megatron_ranks, tmp_path):
    [warning] = megatron_ranks(2, without_optimizer, tmp_path)[0].warnings
    assert "distributed optimizer" in warning
    assert not any("weight_grad" in tag for tag in read_scalars(tmp_path)[1])


def load_after_watch(logdir):
    run = build(**DISTRIBUTED)
    [optimizer] = run.optimizer.chained_optimizers

    def moments():
        return [state["exp_avg"].clone() for state in optimizer.optimizer.state.values()]

    run.train_step()
    saved, checkpoint = moments(), (optimizer.state_dict(), optimizer.get_parameter_state_dp_zero())
    optimizer.optimizer.state.clear()  # As in a new process.
    with shardscope.watch(run.model, run.optimizer, logdir=logdir):
        optimizer.load_state_dict(checkpoint[0])
        for state in optimizer.optimizer.state.values():
            del state["step"]  # The loader is written for Apex's Adam, which has none.
        with torch.no_grad():
            optimizer.load_parameter_state_from_dp_zero(checkpoint[1])
    return saved, moments()


def test_a_checkpoint_that_is_loaded_after_watch_restores_the_moments(megatron_ranks, tmp_path):
    for outcome in megatron_ranks(2, load_after_watch, tmp_path):
        saved, loaded = outcome.value
        assert saved
        torch.testing.assert_close(loaded, saved, rtol=0, atol=0)


def offloaded(logdir):
    """Megatron's hybrid optimizer, with stand-ins for the streams that it copies on."""
    torch.cuda.current_stream = torch.cuda.Stream = torch.cuda.stream = mock.MagicMock()
    torch.Tensor.pin_memory = lambda tensor: tensor
    import megatron.core.optimizer

    megatron.core.optimizer.optimizer_config.is_te_min_version = lambda version: False
    megatron.core.optimizer.CPUAdam = torch.optim.AdamW
    in_bf16 = property(lambda tensor: tensor.dtype is torch.bfloat16)
    with mock.patch.object(torch.Tensor, "is_cuda", in_bf16):  # Only those are offloaded.
        run = build(cpu_offload=True, bf16=True, **DISTRIBUTED)
    hybrid = run.optimizer.chained_optimizers[0].optimizer
    hybrid.pin_cpu_grads = False
    slices = [parameter for group in hybrid.param_groups for parameter in group["params"]]
    before, squares = torch.cat(slices).detach().double(), []
    kinds = ["update", "exp_avg"]
    with shardscope.watch(run.model, run.optimizer, logdir=logdir, kinds=kinds, strict=True):
        for _ in range(STEPS):
            run.train_step()
            after, moments = (
                torch.cat([hybrid.state[own][key] for own in slices]).detach().double()
                for key in ("master_param", "exp_avg")
            )
            squares.append([float((after - before).square().sum()), float(moments.square().sum())])
            before = after
    return torch.tensor(squares)


def test_the_precision_aware_optimizer_with_cpu_offload(megatron_ranks, tmp_path):
    expected = sum(outcome.value for outcome in megatron_ranks(2, offloaded, tmp_path))
    for kind, squares in zip(["update", "exp_avg"], expected.T, strict=True):
        norms = shardscope.load(tmp_path, kinds=kind).values["norm"]
        assert (norms**2).sum(axis=1) == pytest.approx(squares.numpy(), rel=1e-5)


def rerun(logdir):
    run = build(pp=2)
    with shardscope.watch(run.model, run.optimizer, logdir=logdir, strict=True):
        for _ in range(STEPS):
            run.forward_backward()
            run.train_step()


def test_a_step_that_is_run_twice_counts_once(megatron_ranks, expected, tmp_path):
    megatron_ranks(4, rerun, tmp_path)
    assert_matches(read_scalars(tmp_path), expected(4, {"pp": 2}), noise=1e-7)


def with_a_tower(logdir, is_frozen):
    """The model has sequence parallelism, and its vision tower a configuration without it."""
    from megatron.core import tensor_parallel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import MegatronModule
    from megatron.core.transformer.transformer_block import TransformerBlock

    config = build(tp=2, sequence_parallel=True).model[0].config
    model = MegatronModule(config)
    of_tower = dataclasses.replace(config, sequence_parallel=False)
    model.vision = TransformerBlock(of_tower, get_gpt_layer_local_spec())
    model.language = TransformerBlock(config, get_gpt_layer_local_spec())
    model.vision.requires_grad_(not is_frozen)
    with shardscope.watch(model, logdir=logdir, kinds="activation", strict=True) as monitor:
        torch.manual_seed(0)
        features = model.vision(torch.randn(8, 2, config.hidden_size), None)
        tokens = tensor_parallel.scatter_to_sequence_parallel_region(features)
        output = model.language(tokens, None)
        output.square().sum().backward()
        monitor.step()
    return features.norm().item(), output.norm().item()


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_tower_goes_by_its_own_configuration(megatron_ranks, tmp_path, is_frozen):
    (whole, first), (_, second) = (
        o.value for o in megatron_ranks(2, with_a_tower, tmp_path, is_frozen)
    )
    logged = read_scalars(tmp_path)[1]
    assert logged["activation.norm/vision"] == pytest.approx(whole, rel=1e-5)
    assert logged["activation.norm/language"] == pytest.approx((first**2 + second**2) ** 0.5, 1e-5)


def clearing_main_grad(logdir):
    run = build()
    with shardscope.watch(run.model, run.optimizer, logdir=logdir, stats="count", strict=True):
        run.train_step()
        run.forward_backward()
        for parameter in run.model[0].parameters():
            parameter.main_grad.zero_()
        with mock.patch.object(run.model[0], "zero_grad_buffer"):
            run.train_step()


def test_a_batch_that_is_dropped_by_zeroing_main_grad_does_not_count(megatron_ranks, tmp_path):
    megatron_ranks(1, clearing_main_grad, tmp_path)
    first, second = shardscope.load(tmp_path, stats="count").series("activation.count/decoder")[1]
    assert first == second
