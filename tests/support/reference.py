"""The statistics of an unsharded model, the slow and obvious way, without shardscope."""

import collections
import dataclasses
import math
import pathlib

import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

FROM_THE_TRAINER = ("model/loss", "model/learning_rate")
DEFAULT_STATS = ("max", "min", "mean", "norm")
FORMULAS = {
    "max": torch.max,
    "min": torch.min,
    "mean": torch.mean,
    "norm": torch.linalg.vector_norm,
    "rms": lambda x: x.square().mean().sqrt(),
    "absmax": lambda x: x.abs().max(),
    "std": lambda x: x.std(correction=0),
    "kurtosis": lambda x: (x - x.mean()).pow(4).mean() / x.var(correction=0) ** 2,
    "zero_fraction": lambda x: (x == 0).double().mean(),
    "nan_count": lambda x: x.isnan().sum(),
    "inf_count": lambda x: x.isinf().sum(),
    "count": lambda x: torch.tensor(x.numel()),
}


class ReferenceStep(dict):
    """Maps (kind, name) to a step's elements. ``members`` has each head's or expert's value."""

    def __init__(self, tensors=(), members=()):
        super().__init__(tensors)
        self.members = dict(members)


class Reference:
    """Keeps a float64 copy of every tensor. ``steps[n]`` maps (kind, name) to step n's elements."""

    def __init__(self, model, inputs=False):
        self.model = model
        self.steps = {}
        self._seen = collections.defaultdict(list)
        self._members = collections.defaultdict(lambda: collections.defaultdict(list))
        for name, module in model.named_modules():
            name = name or "(root)"
            module.register_forward_hook(lambda m, a, out, name=name: self._output(name, out))
            if inputs:
                module.register_forward_pre_hook(
                    lambda m, a, k, name=name: self._input(name, a, k), with_kwargs=True
                )

    def add(self, kind, name, tensor):
        if tensor is not None:
            dense = tensor.detach().to_dense()
            self._seen[kind, name].append(dense.to(torch.float64, copy=True).flatten())

    def add_once(self, kind, name, tensor):
        if self.model.training and not self._seen[kind, name]:
            self.add(kind, name, tensor)

    def count(self, name, counts):
        """Add to the tokens of a router's experts."""
        if self.model.training:
            [total] = self._seen["expert_load", name] or [0]
            self._seen["expert_load", name] = [total + torch.as_tensor(counts).double()]

    def add_member(self, kind, name, number, tensor):
        """Add to the elements of one head or expert."""
        if self.model.training:
            self._members[kind, name][number].append(tensor.detach().double().flatten())

    def observe(self, name, tensor, kind="activation"):
        self.add(kind, name, tensor)
        if tensor.requires_grad:
            tensor.register_hook(lambda gradient: self.add(kind + "_grad", name, gradient))

    def weights(self, gradient=lambda parameter: parameter.grad):
        for name, parameter in self.model.named_parameters():
            self.add("weight", name, parameter)
            self.add("weight_grad", name, gradient(parameter))

    def end_step(self, divisors=None):
        """``divisors`` gives, by kind, what the tensors are to be divided by."""
        joined = {
            key: torch.cat(v) / (divisors or {}).get(key[0], 1) for key, v in self._seen.items()
        }
        members = {}
        for (kind, name), by_number in self._members.items():
            formula = FORMULAS[
                {"attention_logit": "max", "attention_entropy": "mean"}.get(kind, "rms")
            ]
            elements = [torch.cat(by_number[number]) for number in sorted(by_number)]
            values = members[kind, name] = [
                float(formula(x)) if len(x) else math.nan for x in elements
            ]
            if kind == "expert_output":
                joined[kind, name] = torch.tensor([x for x in values if not math.isnan(x)]).double()
        step = self.steps[len(self.steps) + 1] = ReferenceStep(members=members)
        step.update({key: x for key, x in joined.items() if x.numel()})
        self._members.clear()
        self._seen.clear()

    def step(self, optimizer, state=()):
        """Measure, update the weights, and end the step."""
        self.weights()
        before = {name: p.detach().clone() for name, p in self.model.named_parameters()}
        optimizer.step()
        for name, parameter in self.model.named_parameters() if state else ():
            self.add("update", name, parameter.double() - before[name].double())
            for key in state:
                self.add(key, name, optimizer.state[parameter].get(key))
        self.end_step()

    def _input(self, name, args, kwargs):
        if not self.model.training:
            return None
        if args and _is_view(args[0]):
            args = (args[0].clone(), *args[1:])
        for _, tensor in list(_floats([*args, *kwargs.values()]))[:1]:
            self.observe(name, tensor, "input")
        return args, kwargs

    def _output(self, name, output):
        if not self.model.training:
            return None
        if _is_view(output):
            output = output.clone()
        for index, (path, tensor) in enumerate(_floats(output)):
            self.observe(f"{name}:{'.'.join(path)}" if index else name, tensor)
        return output


def _is_view(value):
    """A hook on a view is lost if an in-place operation follows, so views are copied."""
    return isinstance(value, torch.Tensor) and value._base is not None and value.requires_grad


def _floats(value, path=()):
    if isinstance(value, torch.Tensor):
        if value.is_floating_point() and not isinstance(value, torch.nn.Parameter):
            yield path, value
        return
    if dataclasses.is_dataclass(value):
        value = vars(value)
    items = value.items() if isinstance(value, dict) else []
    for key, item in enumerate(value) if isinstance(value, (tuple, list)) else items:
        yield from _floats(item, (*path, str(key)))


def read_scalars(logdir):
    """``{step: {tag: value}}``, as TensorBoard's own code reads the files."""
    steps = collections.defaultdict(dict)
    for path in sorted(pathlib.Path(logdir).glob("*tfevents*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    steps[event.step][value.tag] = value.simple_value
    return dict(steps)


def read_statistics(logdir):
    """The same without the learning rate, which is known whatever else is not."""
    steps = {}
    for step, scalars in read_scalars(logdir).items():
        scalars.pop("model/learning_rate", None)
        if scalars:
            steps[step] = scalars
    return steps


def without_trainer_logs(logged):
    """Only the statistics, the totals, the loss and the learning rate."""

    def is_kept(tag):
        return (
            not tag.startswith("model/")
            or tag.startswith(("model/weight.", "model/weight_grad."))
            or tag in FROM_THE_TRAINER
        )

    return {
        step: {tag: value for tag, value in scalars.items() if is_kept(tag)}
        for step, scalars in logged.items()
    }


def assert_matches(logged, steps, *, tolerance=1e-4, stats=DEFAULT_STATS, without=None, noise=1e-9):
    """Every tag of the reference is logged, and no other, within ``tolerance`` of its scale.

    ``without(kind, name)`` picks rows that must be absent. ``noise`` is the size of the rounding
    errors in a tensor that is zero on paper.
    """
    assert sorted(logged) == sorted(steps)
    for step, tensors in steps.items():
        wanted = {}
        kept = {key: x for key, x in tensors.items() if not (without and without(*key))}
        for (kind, name), x in kept.items():
            size = float(x.abs().max())
            for stat in stats:
                value = float(FORMULAS[stat](x))
                if stat == "kurtosis" and x.min() == x.max():
                    continue
                scale = size if stat in ("max", "min", "absmax") else float(FORMULAS["rms"](x))
                if stat not in ("max", "min", "mean"):
                    scale = abs(value)
                slack = noise * math.sqrt(x.numel()) if stat == "norm" else noise
                wanted[f"{kind}.{stat}/{name}"] = value, tolerance * scale + slack
            if kind == "update" and (weight := tensors["weight", name].norm()) > 0:
                ratio = float(x.norm() / weight)
                wanted[f"update.ratio/{name}"] = ratio, tolerance * ratio + noise
        for kind in ("weight", "weight_grad"):
            parts = [key for key in tensors if key[0] == kind]
            if parts and all(key in kept for key in parts):
                total = float(torch.cat([tensors[key] for key in parts]).norm())
                wanted[f"model/{kind}.norm"] = total, tolerance * total
        got = {tag: own for tag, own in logged[step].items() if tag not in FROM_THE_TRAINER}
        missing, extra = sorted(wanted.keys() - got.keys()), sorted(got.keys() - wanted.keys())
        assert not missing and not extra, f"step {step}: missing {missing[:9]}, extra {extra[:9]}"
        wrong = [
            f"{tag} is {got[tag]}, not {value}"
            for tag, (value, slack) in wanted.items()
            if not (abs(got[tag] - value) <= slack or repr(got[tag]) == repr(value))
        ]
        assert not wrong, f"step {step}: {len(wrong)} wrong: " + "; ".join(wrong[:9])


def assert_bitwise_equal(outcomes, others):
    """Each rank returned the same weights in both runs."""
    for outcome, other in zip(outcomes, others, strict=True):
        assert outcome.value
        torch.testing.assert_close(outcome.value, other.value, rtol=0, atol=0)
