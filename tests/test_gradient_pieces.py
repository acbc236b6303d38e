"""An optimizer that reduces the gradients itself, and shards its state, gets exact rows."""

import collections

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import shardscope
from support import models
from support.loops import forward, unit
from support.models import Net, Split
from support.reference import FORMULAS, Reference, assert_matches, read_scalars

STEPS = 5
KINDS = ["activation", "activation_grad", "weight", "weight_grad", "update", "exp_avg"]


def piece_of(tensor, how, number, group):
    """What this rank owns of the reduced gradient of the weight with this number."""
    rank, size = (0, 1) if group is None else (group.rank(), group.size())
    if how == "mixed":
        how = ["rows", "flat", "owner", "copies"][number % 4]
    if how == "rows":
        return tensor.tensor_split(size)[rank]
    if how == "flat":
        return tensor.flatten().tensor_split(size)[rank]
    return tensor if how == "copies" or number % size == rank else None


class ReducingOptimizer(torch.optim.Optimizer):
    """Momentum SGD. Its state is of the pieces, though for brevity it also keeps the whole."""

    monitor = None

    def __init__(self, parameters, how, group=None, adds=False, edit=lambda parts: parts):
        super().__init__(parameters, {"lr": 0.01})
        self.how, self.group, self.adds, self.edit = how, group, adds, edit
        self.whole = {}

    def reduce(self):
        self.reduced, parts = {}, {}
        for number, weight in enumerate(self.param_groups[0]["params"]):
            gradient = self.reduced[weight] = weight.grad.clone()
            if self.group is not None:
                dist.all_reduce(gradient, group=self.group)
                gradient /= 1 if self.adds else self.group.size()
            piece = piece_of(gradient, self.how, number, self.group)
            if piece is not None:
                parts[weight] = piece
        return parts

    @torch.no_grad()
    def step(self, parts=None):
        if parts is None:
            parts = self.reduce()
            for item in self.edit(parts).items() if self.monitor else ():
                self.monitor.capture_grads(dict([item]))
            if self.monitor and not parts:
                self.monitor.capture_grads({})
        for weight, piece in parts.items():
            self.state[weight].setdefault("exp_avg", torch.zeros_like(piece)).lerp_(piece, 0.1)
        for weight, gradient in self.reduced.items():
            self.whole.setdefault(weight, torch.zeros_like(gradient)).lerp_(gradient, 0.1)
            weight -= 0.01 * self.whole[weight]


def reference(replicas, adds=False):
    net = Net(Split())
    expected, optimizer = Reference(net), ReducingOptimizer(net.parameters(), "copies")
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        for index in range(replicas):
            (net.loss(net(models.batch(step, index))) / (1 if adds else replicas)).backward()
        expected.step(optimizer, state=["exp_avg"])
    return expected.steps


EDITS = {
    "none": lambda parts: parts,
    "padded": lambda parts: {w: F.pad(piece, (0, 1)) for w, piece in parts.items()},
    "forgotten": lambda parts: {w: piece for w, piece in parts.items() if w.dim() > 1},
    "unreduced": lambda parts: {w: w.grad for w in parts},
}


def train(logdir, tp, how, adds=False, is_early=False, edit="none", **options):
    tp_group, dp_group = models.groups(tp)
    net = Net(Split(tp_group))
    optimizer = ReducingOptimizer(net.parameters(), how, dp_group, adds, EDITS[edit])
    options = {"kinds": KINDS, "strict": True, **options}
    with shardscope.watch(net, optimizer, logdir=logdir, **options) as optimizer.monitor:
        for step in range(1, STEPS + 1):
            optimizer.zero_grad()
            net.loss(net(models.batch(step, dp_group.rank()))).backward()
            parts = optimizer.reduce() if is_early else None
            if is_early:
                optimizer.monitor.capture_grads(parts)
            optimizer.step(parts=parts)


@pytest.mark.parametrize(
    ("size", "tp", "how", "settings"),
    [
        (1, 1, "flat", {}),
        (2, 1, "rows", {}),
        (3, 1, "flat", {}),
        (3, 1, "owner", {"is_early": True}),
        (2, 1, "copies", {}),
        (3, 1, "mixed", {"stats": list(FORMULAS)}),
        (3, 1, "mixed", {"adds": True}),
        (2, 1, "rows", {"adds": True, "is_early": True}),
        (4, 2, "mixed", {}),
    ],
)
def test_pieces_give_the_one_process_numbers(ranks, tmp_path, size, tp, how, settings):
    outcomes = ranks(size, train, tmp_path, tp, how, **settings)
    expected = reference(size // tp, settings.get("adds", False))
    stats = settings.get("stats", ("max", "min", "mean", "norm"))
    assert_matches(read_scalars(tmp_path), expected, stats=stats, tolerance=1e-3)
    assert [outcome.warnings for outcome in outcomes] == [[]] * size
    assert not shardscope.load(tmp_path).alerts


def stage_of_pipeline(number):
    torch.manual_seed(number)
    return torch.nn.Sequential(collections.OrderedDict({f"stage{number}": torch.nn.Linear(4, 4)}))


def tokens_of(step, replica):
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(10 * step + replica))


def train_pipeline(logdir):
    """Two replicas of two stages. The first stage is frozen, and the second adds its gradients."""
    stage, replica = divmod(dist.get_rank(), 2)
    replicas, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    model = stage_of_pipeline(stage)
    optimizer = ReducingOptimizer(model.parameters(), "rows", replicas, adds=True)
    if stage == 0:
        optimizer = torch.optim.SGD(model.requires_grad_(False).parameters(), 0.01)
    kinds = ["input", "activation", "activation_grad", "weight", "weight_grad"]
    with shardscope.watch(model, optimizer, logdir=logdir, kinds=kinds) as optimizer.monitor:
        for step in range(1, STEPS + 1):
            optimizer.zero_grad()
            received = torch.empty(8, 4)
            if stage == 0:
                output = model(tokens_of(step, replica).requires_grad_())
                dist.send(output.detach(), 2 + replica)
                dist.recv(received, 2 + replica)
                output.backward(received)
            else:
                dist.recv(received, replica)
                model(received.requires_grad_()).sum().backward()
                dist.send(received.grad, replica)
            optimizer.step()


def test_added_pieces_are_noticed_in_a_pipeline_whose_layout_is_found(ranks, tmp_path):
    """The later stage drops its root's input, and that renumbers its gradients' rows."""
    ranks(4, train_pipeline, tmp_path)
    run = shardscope.load(tmp_path)
    assert (run.layout.pp, run.layout.dp) == (2, 2)
    assert run.series("activation_grad.max/stage1")[1].tolist() == [1] * STEPS


class StackingOptimizer(torch.optim.Optimizer):
    """Each rank has the momentum of some weights, as one padded stack under the first weight."""

    def step(self, monitor, copies_pieces):
        weights, rank = self.param_groups[0]["params"], dist.get_rank()
        stack = torch.stack([*(weight.grad for weight in weights), torch.zeros(3, 3)])
        dist.all_reduce(stack)
        mine = stack[2 * rank : 2 * rank + 2] / 2
        pieces = [piece.clone() for piece in mine] if copies_pieces else mine
        monitor.capture_grads(dict(zip(weights[2 * rank : 2 * rank + 2], pieces, strict=False)))
        self.state[weights[0]].setdefault("momentum_buffer", torch.zeros_like(mine)).add_(mine)


def chain():
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(3, 3, bias=False) for _ in range(3)))


def train_stacked(logdir, copies_pieces):
    model = chain()
    optimizer = StackingOptimizer(model.parameters(), {})
    kinds = ["weight", "weight_grad", "momentum_buffer"]
    with shardscope.watch(model, optimizer, logdir=logdir, kinds=kinds, strict=True) as monitor:
        for step in (1, 2):
            optimizer.zero_grad()
            model(models.batch(step, dist.get_rank())).square().sum().backward()
            optimizer.step(monitor, copies_pieces)


@pytest.mark.parametrize("copies_pieces", [False, True])
def test_stacked_state_is_merged_if_the_pieces_show_its_layout(ranks, tmp_path, copies_pieces):
    first, _ = ranks(2, train_stacked, tmp_path, copies_pieces)
    model, expected, momentum = chain(), Reference(torch.nn.Module()), {}
    for step in (1, 2):
        model.zero_grad()
        for index in range(2):
            (model(models.batch(step, index)).square().sum() / 2).backward()
        for name, weight in model.named_parameters():
            momentum[name] = momentum.get(name, 0) + weight.grad
            expected.add("weight", name, weight)
            expected.add("weight_grad", name, weight.grad)
            expected.add("momentum_buffer", name, None if copies_pieces else momentum[name])
        expected.end_step()
    assert_matches(read_scalars(tmp_path), expected.steps)
    reasons = [row.reason for row in shardscope.load(tmp_path, kinds="momentum_buffer").rows]
    assert ["in another shape" in reason for reason in reasons] == [copies_pieces] * 3
    assert len(first.warnings) == copies_pieces


def test_a_histogram_counts_each_element_once(ranks, tmp_path):
    [first, _] = ranks(2, train, tmp_path, 1, "mixed", histograms="weight_grad:*")
    fractions = [tag for tag in read_scalars(tmp_path)[STEPS] if "underflow_fp16" in tag]
    assert len(fractions) == len(list(Net(Split()).parameters())) and not first.warnings


@pytest.mark.parametrize(
    ("how", "edit", "reason"),
    [
        ("flat", "padded", "without padding"),
        ("rows", "forgotten", "every element of every trained weight"),
        ("copies", "unreduced", "once they are reduced"),
    ],
)
def test_pieces_that_do_not_make_up_the_gradient_are_left_out(ranks, tmp_path, how, edit, reason):
    kinds = ["activation", "activation_grad", "weight", "weight_grad"]
    first, _ = ranks(2, train, tmp_path, 1, how, edit=edit, kinds=kinds)
    expected = reference(2)
    for tensors in expected.values():
        for key in [key for key in tensors if key[0] not in kinds]:
            del tensors[key]

    def is_left_out(kind, name):
        is_vector = name.endswith(("bias", "norm.weight"))
        return kind == "weight_grad" and (is_vector or edit != "forgotten")

    assert_matches(read_scalars(tmp_path), expected, without=is_left_out)
    assert any(reason in text and "model/weight_grad.norm" in text for text in first.warnings)
    assert not shardscope.load(tmp_path).alerts


def test_pieces_are_unscaled_also_in_a_compiled_step(fresh_compiler, watch, reports):
    class Doubling(torch.optim.SGD):
        def step(self):
            monitor.capture_grads({model.weight: 2 * model.weight.grad.flatten()})

    model, _ = unit()
    optimizer = Doubling(model.parameters(), 0.0)
    step = torch.compile(optimizer.step, backend="eager")
    with watch(model, optimizer, grad_scale=8) as monitor:
        for x in (1, 2, 3):
            optimizer.zero_grad()
            (8 * forward(model, x)).backward()
            step()
    assert [report.scalars()["weight_grad.max/weight"] for report in reports] == [2, 4, 6]


def test_bad_parts_are_refused(watch):
    model, optimizer = unit()
    with watch(model, optimizer) as monitor:
        for parts, message in (
            ([model.weight], "needs a dict"),
            ({"weight": model.weight}, "parameters as keys, but got a str"),
            ({model.weight: 1.0}, "a tensor for each weight"),
        ):
            with pytest.raises(ValueError, match=message):
                monitor.capture_grads(parts)


def test_no_pieces_leave_another_optimizers_gradients_alone(watch, reports):
    model = torch.nn.Sequential(unit()[0], unit()[0])
    optimizers = [torch.optim.SGD(layer.parameters(), 0.0) for layer in model]
    with watch(model, optimizers) as monitor:
        forward(model, 3).backward()
        monitor.capture_grads({})
        monitor.capture_grads({model[0].weight: torch.tensor([5.0])})
        for optimizer in optimizers:
            optimizer.step()
    assert [reports[0].scalars()[f"weight_grad.max/{n}.weight"] for n in (0, 1)] == [5, 3]
