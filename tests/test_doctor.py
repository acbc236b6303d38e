"""``shardscope doctor``, and the choice of a network interface."""

import socket
import subprocess
import sys

import pytest
import torch

import shardscope
from shardscope.cli import main
from shardscope.doctor import checks
from shardscope.exchange import interfaces, private
from shardscope_hooks.kernels import choice
from shardscope_hooks.kernels.cpu import NumbaKernel
from support.loops import means, take_step, unit
from support.simulated_gpu import LateKernel

on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it would examine the GPU")


def statuses(output):
    return {
        line[8:21].strip(): line[:8].strip() for line in output.splitlines() if line[:8].strip()
    }


@on_cpu
def test_all_is_well_and_nothing_is_left_behind(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    for name in ("versions", "device", "kernel", "bandwidth", "launch", "step"):
        assert statuses(output)[name] == "ok"
    assert f"torch {torch.__version__}" in output and output.endswith("All is well.\n")
    assert not list(tmp_path.iterdir())


@on_cpu
def test_a_missing_kernel_is_a_note_and_a_wrong_one_a_failure(capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(choice, "fused_kernels", lambda *given: [])
        assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert statuses(output)["kernel"] == "note" and "shardscope[cpu]" in output

    monkeypatch.setattr(NumbaKernel, "measure_many", lambda *args: None)
    assert main(["doctor"]) == 1
    output = capsys.readouterr().out
    assert statuses(output)["kernel"] == "FAILED" and "fix: install a numba" in output
    assert statuses(output)["step"] == "ok"


@pytest.mark.parametrize(("is_capturable", "status"), [(True, "ok"), (False, "FAILED")])
def test_the_graph_check_on_the_simulated_gpu(simulated, monkeypatch, is_capturable, status):
    monkeypatch.setattr(LateKernel, "is_capturable", is_capturable)
    assert checks.graph_replay(simulated.where).status == status


@pytest.mark.parametrize("interface", [None, "no-such-interface"])
def test_under_torchrun_it_tries_the_monitors_connections(monkeypatch, interface):
    if interface:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", interface)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    done = subprocess.run([*torchrun, "-m", "shardscope", "doctor"], capture_output=True, text=True)
    assert done.stdout.count("versions") == 1
    if interface:
        assert done.returncode and "rank 1: ConnectionError" in done.stdout
        assert "fix: start the same command on every node, and set GLOO_SOCKET" in done.stdout
    else:
        assert done.returncode == 0 and "2 ranks merged a step" in done.stdout


@pytest.fixture
def host(monkeypatch):
    """A made-up one, whose name resolves to loopback, and whose ib0 is down."""
    names = ["lo", "docker0", "eth0", "eth1", "eth10", "ib0", "ib1"]
    routes = {"head": "10.0.0.7", "here": "127.0.1.1", socket.gethostname(): "127.0.1.1"}
    monkeypatch.setattr(socket, "if_nameindex", lambda: list(enumerate(names)))
    monkeypatch.setattr(private, "gloo_can_listen", lambda name: name != "ib0")
    monkeypatch.setattr(interfaces, "_address_towards", routes.get)
    monkeypatch.setattr(interfaces, "_default_route", lambda: None)
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "MASTER_ADDR", "LOCAL_WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("environment", "chosen"),
    [
        ({}, None),
        ({"GLOO_SOCKET_IFNAME": "eth0", "NCCL_SOCKET_IFNAME": "ib"}, None),
        ({"NCCL_SOCKET_IFNAME": "ib"}, "ib1"),
        ({"NCCL_SOCKET_IFNAME": "bond,eth"}, "eth0"),
        ({"NCCL_SOCKET_IFNAME": "=eth,eth10"}, "eth10"),
        ({"NCCL_SOCKET_IFNAME": "^eth"}, "ib1"),
        ({"NCCL_SOCKET_IFNAME": "^=eth0"}, "eth1"),
        ({"NCCL_SOCKET_IFNAME": "bond", "MASTER_ADDR": "head"}, "10.0.0.7"),
        ({"MASTER_ADDR": "here", "LOCAL_WORLD_SIZE": "8", "WORLD_SIZE": "8"}, None),
        ({"MASTER_ADDR": "here", "LOCAL_WORLD_SIZE": "8", "WORLD_SIZE": "16"}, "eth0"),
    ],
    ids=str,
)
def test_the_choice_of_an_interface(host, monkeypatch, environment, chosen):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    interface = interfaces.choose()
    assert (interface.name or interface.address) == chosen


def train_with(logdir, interface):
    interfaces.choose = lambda: interface
    model, optimizer = unit()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "no-such-interface")  # What gloo would take by itself.
        with shardscope.watch(model, optimizer, logdir=logdir, strict=True):
            take_step(model, optimizer, 3)


@pytest.mark.skipif(sys.platform != "linux", reason="loopback has another name")
@pytest.mark.parametrize("choice", [{"name": "lo"}, {"address": "127.0.0.1"}], ids=str)
def test_the_groups_listen_where_it_was_chosen(ranks, tmp_path, choice):
    assert private.gloo_can_listen("lo") and not private.gloo_can_listen("no-such-interface")
    assert interfaces._address_towards("127.0.0.1") == "127.0.0.1"
    ranks(2, train_with, tmp_path, interfaces.Interface("a test", **choice))
    assert means(tmp_path) == {1: 3}
