"""The table of ``make gpu``, rehearsed at a tiny size. No time is looked at."""

import pytest
import torch

import on_gpu

OURS = ["nothing", "every step", "every tenth step", "an unmeasured step"]
OTHERS = ["textbook hooks", "torch's reductions, one sync a step"]
ATTENTION = ["nothing", *(f"both attention kinds, {name}" for name in OURS[1:])]

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")


def warnings_in(caplog):
    ours = [record for record in caplog.records if record.name == "shardscope"]
    return [r.message for r in ours if r.levelname != "INFO" and on_gpu.is_no_alert(r)]


def contenders(capsys, mode):
    on_gpu.main(["--tiny", "--rounds", "1", "--modes", mode])
    _, _, *lines = capsys.readouterr().out.splitlines()
    return [line.split("|")[3].strip() for line in lines]


@pytest.mark.parametrize(("mode", "expected"), [("eager", OURS + OTHERS), ("compiled", OURS)])
def test_each_contender_runs_and_no_row_is_left_out(capsys, caplog, mode, expected):
    assert contenders(capsys, mode) == 2 * expected + ATTENTION
    assert not warnings_in(caplog)


def test_the_graphed_lines_on_the_simulated_gpu(simulated, capsys, caplog):
    assert contenders(capsys, "graphed") == 2 * OURS + ATTENTION
    assert not warnings_in(caplog)


def test_the_real_sizes_are_refused_without_a_gpu(capsys):
    with pytest.raises(SystemExit):
        on_gpu.main([])
    assert "pass --tiny" in capsys.readouterr().err
