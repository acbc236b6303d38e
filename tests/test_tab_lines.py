"""Which lines the tab's picture has, and in which order. tests/tab has it in a browser."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardscope.core.rows import Row
from shardscope.plugin.lines import Lines, Shows
from shardscope.plugin.tree import nodes_around, tree_of
from support.architectures import ARCHITECTURES, LSTMClassifier, train
from support.stored import tab_lines


def lines_of(kind="activation", opened=(), **names_by_kind):
    rows = tuple(Row(key, name) for key, names in names_by_kind.items() for name in names.split())
    return Lines(rows, kind, opened, False, can_merge=lambda _: True, member_counts={})


def names(lines):
    return " ".join(line.name for line in lines)


def test_parts_without_a_number_are_in_the_picture(tmp_path):
    train(LSTMClassifier, tmp_path, 1)
    expected = ["embedding", "lstm", "classifier.0", "classifier.1", "classifier", "(root)"]
    assert tab_lines(tmp_path) == tab_lines(tmp_path, kind="activation_grad") == expected
    modules = [name.partition(".")[0] for name in tab_lines(tmp_path, kind="weight_grad")]
    assert [name for name, _ in itertools.groupby(modules)] == ["embedding", "lstm", "classifier"]


@pytest.mark.parametrize("measured", ["activation", "activation_grad", "input"])
def test_any_kind_of_the_passes_puts_the_weights_in_order(tmp_path, measured):
    train(ARCHITECTURES["resnet"].build, tmp_path, 1, kinds=[measured, "weight"])
    assert tab_lines(tmp_path, kind="weight") == ["conv1.weight", "bn1", "layer1", "layer2", "fc"]


@pytest.mark.parametrize(
    ("stored", "shown"),
    [
        ("m.experts.2 m.experts.0 m.experts.10 out", "m.experts.0 m.experts.2 m.experts.10 out"),
        ("m.experts.expert_1 m.experts.expert_0", "m.experts.expert_0 m.experts.expert_1"),
        ("m.router m.ffn.1 m.ffn.0", "m.router m.ffn.0 m.ffn.1"),
        ("m.gate m.ups.1 m.ups.0", "m.gate m.ups.1 m.ups.0"),
        ("up.2.a up.2 up.1.a up.1 up.0.a up.0", "up.2.a up.2 up.1.a up.1 up.0.a up.0"),
        ("l.2.a l.1.a l.2 l.1", "l.1.a l.1 l.2.a l.2"),  # Layer 1 was dropped in the first pass.
        ("conv.0 norm.0 conv.1 norm.1", "conv.0 norm.0 conv.1 norm.1"),
        ("m.w1 m.w3 m.w2 m", "m.w1 m.w3 m.w2 m"),
    ],
)
def test_lines_are_in_order_of_execution_but_experts_by_number(stored, shown):
    assert names(lines_of(activation=stored).as_list("")) == shown
    turned = " ".join(reversed(stored.split()))
    assert names(lines_of("activation_grad", activation_grad=turned).as_list("")) == shown
    weights = " ".join(f"{name}.weight" for name in sorted(stored.split()) if name != "m")
    in_order = names(lines_of("weight", activation=stored, weight=weights).as_list("")).split()
    leaves = [name for name in shown.split() if f"{name}." not in stored]
    assert [name for name in in_order if name[:-7] in leaves] == [
        f"{leaf}.weight" for leaf in leaves
    ]


@pytest.mark.parametrize(
    ("stored", "top"),
    [
        ("net.a net.b net (root)", "net.a net.b net (root)"),
        ("0 1.0.a 1.0 1.1.a 1.1 1 2", "0 1.0 1.1 1 2"),
        ("stem.a stem.b stem s.0.l.0 s.0.l.1 s.0 s.1.l.0 s.1 head", "stem s.0 s.1 head"),
        ("in moe.router moe.experts.0 moe.experts.1 moe", "in moe.router moe.experts moe"),
    ],
)
def test_the_top_level_looks_through_wrappers(stored, top):
    assert names(lines_of(activation=stored).as_tree()) == top


def test_an_output_comes_after_its_parts_and_an_input_before():
    outputs = lines_of(opened={"l.0"}, activation="l.0.a l.0 l.0:1 l.1").as_tree()
    assert names(outputs) == "l.0 l.0.a l.0 l.0:1 l.1" and outputs[0].shows is Shows.NOTHING
    inputs = lines_of("input", opened={"l.0"}, input="l.0 l.0.a l.1").as_tree()
    assert names(inputs) == "l.0 l.0.a l.1" and inputs[0].shows is Shows.ROW


MODULES = "l.0.mlp.fc1 l.0.mlp.fc2 l.0.mlp l.0.x_fc2 l.0 l.10.Fc2[a] head"


@pytest.mark.parametrize(
    ("kind", "pattern", "expected"),
    [
        ("activation", "*.mlp", "l.0.mlp"),
        ("activation", "mlp.fc*", "l.0.mlp.fc1 l.0.mlp.fc2"),
        ("activation", "l.1?", "l.10.Fc2[a]"),
        ("activation", "fc2", "l.0.mlp.fc2 l.0.x_fc2 l.10.Fc2[a]"),
        ("activation", "Fc2[", "l.10.Fc2[a]"),
        ("activation", "_fc?", "l.0.x_fc2"),
        ("weight", "*.fc2", "l.0.mlp.fc2.w"),
        ("weight", "*.mlp", "l.0.mlp.fc1.w l.0.mlp.fc2.w"),
        ("weight", "*.none", ""),
    ],
)
def test_a_filter(kind, pattern, expected):
    lines = lines_of(kind, activation=MODULES, weight="l.0.mlp.fc1.w l.0.mlp.fc2.w l.0.x_fc2.w")
    assert names(lines.as_list(pattern)) == expected


PIECES = st.sampled_from(["a", "b1", "b2", "0", "1", "experts", "", ":", "a:1", "(root)", "²", " "])
NAMES = st.lists(st.lists(PIECES, min_size=1, max_size=4).map(".".join), unique=True, min_size=1)


@given(NAMES, st.sampled_from(["activation", "input", "weight_grad", "scalar"]))
def test_whatever_the_names_each_row_is_in_one_line_and_can_be_opened_to(stored, kind):
    rows = tuple(Row(kind, name) for name in stored)

    def lines(opened):
        return Lines(rows, kind, opened, False, lambda _: True, {}).as_tree()

    for position in range(len(rows)):
        *parents, leaf = nodes_around(tree_of(rows, kind), position)
        shown = lines({node.name for node in parents})
        assert sorted(row for line in shown for row in line.covers) == list(range(len(rows)))
        assert (leaf.name, (position,)) in [(line.name, line.rows) for line in shown]


def test_numbered_leaves_make_no_wrapper_of_their_module_for_any_kind():
    modules = ["a", "b", "c", "mid.conv1", "mid.conv2"]
    weights = " ".join(f"{name}.{part}" for name in modules for part in ("weight", "bias"))
    stored = {"activation": " ".join([*modules, "mid"]), "weight": weights}
    for kind in stored:
        assert names(lines_of(kind, **stored).as_tree()) == "a b c mid"
