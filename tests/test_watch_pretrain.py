"""What ``watch_pretrain`` says before there is a loop. tests/test_megatron_lm.py runs the loop."""

import sys

import pytest

from shardscope.integrations.megatron import watch_pretrain


def test_a_misspelt_option_is_refused_at_once():
    with pytest.raises(TypeError, match=r"no option 'evry'; choose from .*every"):
        watch_pretrain(evry=10)


def test_without_the_training_loop_it_names_the_other_call(monkeypatch):
    monkeypatch.setitem(sys.modules, "megatron.training.training", None)
    with pytest.raises(ImportError, match=r"shardscope\.watch\(model, optimizer\)"):
        watch_pretrain()
