"""A tensor is read once for all its names if that is provably right, and otherwise for each."""

import pytest
import torch
from torch import nn

import shardscope
from shardscope_hooks.kernels.cpu import NumbaKernel
from support.graphs import captured
from support.reference import Reference, assert_matches, read_scalars

FLOWING = ["activation", "activation_grad"]


class Parent(nn.Module):
    """It returns its child's very output, after ``between`` has had it."""

    def __init__(self, between=lambda output: None):
        super().__init__()
        self.child, self.between = nn.Linear(4, 4, bias=False), between

    def forward(self, x):
        output = self.child(x)
        self.between(output)
        return output


@pytest.fixture
def reads(monkeypatch):
    """The shape of each tensor that the kernel has read."""
    shapes, measure = [], NumbaKernel.measure

    def count(self, tensor, *args):
        shapes.append(tensor.shape)
        measure(self, tensor, *args)

    monkeypatch.setattr(NumbaKernel, "measure", count)
    monkeypatch.setattr(NumbaKernel, "prepared", lambda *args: None)
    return shapes


def train(build, logdir, reads=None, wrap=lambda model: model, **options):
    """Check three steps against the reference, and return how many tensors the last has read."""
    data, runs = torch.randn(3, 2, 4), []
    for _ in range(2):
        torch.manual_seed(0)
        model = build()
        runs.append((model, torch.optim.SGD(model.parameters(), 0.1)))
    (model, optimizer), (twin, twins_optimizer) = runs
    reference = Reference(twin)
    with shardscope.watch(
        model, optimizer, logdir=logdir, kinds=FLOWING, alerts=False, strict=True, **options
    ):
        run = wrap(model)
        for x in data:
            if reads is not None:
                reads.clear()
            run(x).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    for x in data:
        twin(x).square().sum().backward()
        reference.step(twins_optimizer)
        twins_optimizer.zero_grad()
    expected = {}
    for step, tensors in reference.steps.items():
        expected[step] = {row: values for row, values in tensors.items() if row[0] in FLOWING}
    assert_matches(read_scalars(logdir), expected)
    return None if reads is None else len(reads)


def test_one_gradient_under_two_names_is_read_once(tmp_path, reads):
    # The value is read twice, since the parent may have edited it without a trace.
    assert train(Parent, tmp_path, reads) == 3


def test_nested_sequentials_share_the_reading_of_their_last_child(tmp_path, reads):
    def build():
        return nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Sequential(nn.Tanh())))

    assert train(build, tmp_path, reads) == 4


def double_without_a_trace(tensor):
    tensor.data.mul_(2)


class Tripled(nn.Linear):
    def __call__(self, x):
        return 3 * super().__call__(x)


def with_editing_hook():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4)))
    model[1].register_forward_hook(lambda module, args, output: double_without_a_trace(output))
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(nn.Linear(4, 4), Parent(double_without_a_trace)),
        lambda: nn.Sequential(nn.Linear(4, 4), Parent(torch.Tensor.relu_)),
        lambda: nn.Sequential(nn.Linear(4, 4), Parent(lambda x: x.register_hook(torch.neg))),
        with_editing_hook,
        lambda: nn.Sequential(nn.Linear(4, 4), Tripled(4, 4)),
    ],
    ids=[
        "an edit through .data",
        "an edit in place",
        "a gradient's hook",
        "a forward hook",
        "a __call__",
    ],
)
def test_whatever_may_change_a_tensor_between_its_names_gives_each_its_own_value(tmp_path, build):
    train(build, tmp_path)


def test_a_row_with_a_histogram_is_read_for_itself(watch, reports):
    model = Parent()
    with watch(model, histograms="(root)") as monitor:
        (1e-9 * model(torch.ones(4))).sum().backward()
        monitor.step()
    assert reports[0].scalars()["activation_grad.underflow_fp16/(root)"] == 1


@pytest.mark.parametrize(("between", "count"), [(lambda x: None, 6), (torch.Tensor.relu_, 8)])
@pytest.mark.usefixtures("fresh_compiler")
def test_inductor_reads_one_value_once(tmp_path, reads, between, count):
    def build():
        return nn.Sequential(nn.Linear(4, 4), Parent(between), nn.Tanh())

    assert train(build, tmp_path, reads, wrap=torch.compile) == count


@torch.library.custom_op("tests::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


class Edit(nn.Module):
    """Inductor makes each of these edits in its input's own memory."""

    def __init__(self, how):
        super().__init__()
        self.how = how

    def forward(self, x):
        if self.how == "index":
            return x.index_put((torch.tensor([1]),), torch.tensor(50.0))
        x = x.clone()
        if self.how == "mask":
            x[torch.tensor([True, False])] = 0.0
        elif self.how == "slice":
            x[:, :1] = 7.0
        else:
            double_(x.detach())
        return x


@pytest.mark.parametrize("how", ["index", "mask", "slice", "operator"])
@pytest.mark.usefixtures("fresh_compiler")
def test_inductor_reads_a_buffer_again_once_it_is_edited(tmp_path, how):
    train(
        lambda: nn.Sequential(nn.Linear(4, 4), Edit(how), nn.Tanh()), tmp_path, wrap=torch.compile
    )


def test_a_cuda_graph_reads_one_gradient_once(simulated, watch, reports):
    model, x = Parent(), torch.ones(2, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with watch(model, optimizer, kinds=FLOWING, alerts=False):
        graph = captured(lambda: (3 * model(x)).sum().backward())
        graph.replay()
        optimizer.step()
    values = reports[0].scalars()
    assert values["activation_grad.mean/child"] == values["activation_grad.mean/(root)"] == 3
    assert simulated.launches == 3
