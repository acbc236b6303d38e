"""``notify=`` posts each alert once, keeps its URL secret, and costs the job nothing."""

import logging
import math
import os
import signal
import time
import urllib.parse

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardscope
from shardscope.sinks import notify
from support import webhook as webhooks
from support.loops import forward, means, take_step, unit
from support.stored import ask_tab
from support.webhook import SECRET


@pytest.fixture
def webhook():
    with webhooks.running() as server:
        yield server


def at_steps(*steps, handled=()):
    def rule(report):
        if report.step in steps:
            is_handled = report.step in handled
            return shardscope.Alert(
                report.step, "mine", "", str(report.step), (), "!", 0, is_handled
            )

    return {"mine": rule}


def train(watch, steps, **options):
    model, optimizer = unit()
    with watch(model, optimizer, **options):
        for step in range(1, steps + 1):
            take_step(model, optimizer, step)


def assert_is_secret(logdir, *texts):
    assert not any(SECRET in text for text in texts)
    assert not any(SECRET.encode() in path.read_bytes() for path in logdir.rglob("*.*"))


def test_each_alert_that_is_not_handled_is_posted_once(watch, webhook, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    train(watch, 6, notify=webhook.url, alerts=at_steps(2, 3, 5, handled=[3]))
    assert [post["text"].splitlines()[:2] for post in webhook.posts] == [
        [f"...{str(tmp_path)[-24:]}: step {step}, mine: !", f"    Run: {tmp_path}"]
        for step in (2, 5)
    ]
    assert [post["alert"]["step"] for post in webhook.posts] == [2, 5]
    assert webhook.requests[0][1]["Content-Type"] == "application/json"
    assert_is_secret(tmp_path, caplog.text, str(webhook.posts))


def test_the_environment_gives_the_url_and_tensorboards(watch, webhook, monkeypatch):
    monkeypatch.setenv("SHARDSCOPE_NOTIFY", webhook.url.replace("//", "//me:p%40ss@") + "\n")
    monkeypatch.setenv("SHARDSCOPE_TENSORBOARD_URL", "https://boards.example/team/")
    train(watch, 2, alerts=at_steps(1), notify=False)
    assert not webhook.requests
    train(watch, 2, alerts=at_steps(1))
    [post], [(_, headers)] = webhook.posts, webhook.requests
    assert post["text"].splitlines()[-1].startswith("https://boards.example/team/#shardscope&")
    assert headers["Authorization"] == "Basic bWU6cEBzcw=="


def test_names_stay_text_and_the_link_finds_the_run(watch, webhook, tmp_path):
    name = "<!channel> & @here\n<a|b>"
    model = nn.Sequential()
    model.add_module(name, nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with watch(model, optimizer, notify=webhook.url):
        take_step(model, optimizer, math.nan)
    [post] = webhook.posts
    text, *details, link = post["text"].split("\n")
    assert all(line.startswith("    ") for line in details) and "Likely cause" not in text
    assert "&lt;!channel&gt; &amp; @\u2060here\\n&lt;a|b&gt;" in text and post["mrkdwn"] is False
    assert not {"<", ">", " "} & set(link)
    view = dict(urllib.parse.parse_qsl(link.partition("#")[2].replace("p.shardscope.", "")))
    assert (view["kind"], view["name"], view["step"]) == ("activation", name, "1")
    assert ask_tab(tmp_path, "launch", launch=view["launch"], step=1) == {"run": ".", "attempt": ""}


def test_a_passing_failure_is_retried(watch, webhook, caplog):
    webhook.statuses = [503, 429]
    train(watch, 2, notify=webhook.url, alerts=at_steps(1))
    assert (len(webhook.requests), len(webhook.posts)) == (3, 1) and "notify" not in caplog.text


@pytest.mark.parametrize("fault", [302, 404, 500, "refused", "silent"])
def test_a_dead_endpoint_costs_one_warning(
    watch, webhook, tmp_path, caplog, monkeypatch, free_port, fault
):
    url = webhook.url
    if fault == "refused":
        url = url.replace(str(webhook.server_port), str(free_port))
    elif fault == "silent":
        webhook.may_answer.clear()
        monkeypatch.setattr(notify, "_TIMEOUT", 0.2)
    else:
        webhook.statuses = [fault] * 100
    train(watch, 30, notify=url, alerts=at_steps(*range(30)))
    assert caplog.text.count("notify:") == 1 and len(webhook.requests) <= 4
    assert len(means(tmp_path)) == 30
    assert_is_secret(tmp_path, caplog.text)


def test_an_endpoint_that_hangs_holds_up_no_step(watch, webhook, tmp_path, reports):
    webhook.may_answer.clear()
    model, optimizer = unit()
    with watch(model, optimizer, notify=webhook.url, alerts=at_steps(1)):
        for _ in range(5):
            take_step(model, optimizer)
        while len(reports) < 5:
            time.sleep(0.01)
        assert len(means(tmp_path)) == 5 and not webhook.posts
        webhook.may_answer.set()


def test_a_flood_is_summed_up(watch, webhook, monkeypatch):
    monkeypatch.setattr(notify, "_SECONDS_PER_POST", 1e6)
    train(watch, 50, notify=webhook.url, alerts=at_steps(*range(51)))
    assert [post["alert"]["step"] for post in webhook.posts] == list(range(1, 12))
    assert "40 alerts were held back. The first: step 11" in webhook.posts[-1]["text"]


@pytest.mark.parametrize(
    "url",
    [
        f"hooks.example/{SECRET}",
        f"file:///{SECRET}",
        f'"https://hooks.example/{SECRET}"',
        f"https://hooks.example:{SECRET}/",
        f"https://[{SECRET}/",
        f"https://hooks.example/a {SECRET}",
        [f"https://hooks.example/{SECRET}"],
    ],
)
def test_a_bad_url_is_refused_and_not_shown(watch, url):
    with pytest.raises(ValueError, match="notify must be a URL") as caught:
        watch(*unit(), notify=url)
    assert SECRET not in str(caught.value) and caught.value.__context__ is None


def die(logdir, url, how, value):
    """The last rank stops within step 3, while the others wait for it."""
    model, optimizer = unit()
    group = shardscope.ProcessGroup(dp_degree=dist.get_world_size())
    options = {"logdir": logdir, "group": group, "notify": url, "kinds": "activation"}
    with shardscope.watch(model, optimizer, **options) as monitor:
        for _ in range(2):
            take_step(model, optimizer, 1 + dist.get_rank())
        monitor.flush()
        dist.barrier()
        is_last = dist.get_rank() == dist.get_world_size() - 1
        forward(model, value if is_last else 1)
        if is_last and how == "SIGTERM":
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)
        if is_last:
            raise {"exception": RuntimeError("out of memory"), "Ctrl-C": KeyboardInterrupt()}[how]
        dist.barrier()


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("how", "value", "text"),
    [
        ("exception", math.nan, "step 3, nonfinite: activation (root) is the first to hold NaN"),
        ("SIGTERM", math.nan, "step 3 was not finished"),
        ("exception", 1.0, "raised RuntimeError (out of memory)"),
    ],
)
def test_the_step_that_a_job_dies_in_is_posted(ranks, webhook, tmp_path, size, how, value, text):
    ranks.outcomes(size, die, tmp_path, webhook.url, how, value)
    [post] = webhook.posts
    assert text in post["text"] and "launch=" in post["link"]
    assert_is_secret(tmp_path)


@pytest.mark.parametrize("how", ["SIGTERM", "Ctrl-C"])
def test_a_job_that_is_told_to_stop_posts_nothing(ranks, webhook, tmp_path, how):
    ranks.outcomes(1, die, tmp_path, webhook.url, how, 1.0)
    assert shardscope.load(tmp_path).unfinished.step == 3 and not webhook.requests
