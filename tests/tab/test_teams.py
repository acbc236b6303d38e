"""The link of a posted alert, the trainer's logs above the picture, and changes of settings."""

import math

from playwright.sync_api import expect

from shardscope.monitor import store_trainers_log
from support import webhook as webhooks
from support.browser import Tab
from support.stored import Job, write_run
from support.tensorboard import tensorboard


def test_a_posted_link_leads_to_the_alert_even_after_a_resume(page, tmp_path, monkeypatch):
    logdir = tmp_path / "team" / "my run"
    with tensorboard(tmp_path) as url, webhooks.running() as webhook:
        monkeypatch.setenv("SHARDSCOPE_TENSORBOARD_URL", url)
        write_run(logdir, [1, 2, 3, math.nan], names=["a & b", "c"], notify=webhook.url)
        write_run(logdir, [3, 4, 5], names=["a & b", "c"], start_step=2)
        write_run(tmp_path / "later", [1])
        tab = Tab(page, url)
        link = webhook.posts[0]["link"]
        for open_link in (
            lambda: page.goto(link),
            lambda: (page.goto("about:blank"), page.goto(link)),
        ):
            open_link()
            expect(tab.details.locator("h2")).to_contain_text("a & b")
            expect(tab.find(".alerts .followed")).to_contain_text("step 4 · nonfinite")
            tab.settle()
            address = tab.address
            assert (address["run"], address["attempt"], address["step"]) == (
                "team/my run",
                "1",
                "4",
            )
            assert "launch" not in address

        page.goto(link.replace("launch=", "launch=0"))
        expect(tab.message).to_contain_text("not within TensorBoard's --logdir")
        tab.choose(run="later")
        assert tab.lines == ["0"]


def test_the_trainers_logs_and_changes_of_settings_are_shown(open_tab, tmp_path):
    job = Job(tmp_path, every=2)
    with job.monitor as monitor:
        for step in range(1, 9):
            monitor.scalar("tokens", 10.0 * step)
            job.train([step])
            store_trainers_log(monitor, {"reward": step / 4, "<b>entropy</b>": 2, "text": "no"})
            if step == 4:
                monitor.configure(every=1)
    tab = open_tab()
    captions = tab.find(".captions div")
    expect(captions).to_have_text(["reward"])
    tab.choose(scalars="<b>entropy</b>")
    tab.choose(scalars="tokens")
    tab.page.reload()
    expect(captions).to_have_text(["reward", "<b>entropy</b>", "tokens"])
    tab.settle()
    tab.hover("0", 2)
    expect(captions).to_have_text(["reward1 at 4", "<b>entropy</b>2 at 4", "tokens40 at 4"])
    for name in ("reward", "tokens", "<b>entropy</b>"):
        tab.choose(scalars=name)
    expect(captions).to_have_count(0)

    tab.find(".changes summary").click()
    expect(tab.find(".changes p")).to_have_text("From step 5: every=1 (was 2)")
