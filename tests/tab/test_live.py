"""Runs that appear, grow, are resumed and are deleted while the tab is open."""

import shutil

import pytest
from playwright.sync_api import expect
from torch.utils.tensorboard import SummaryWriter

import shardscope
from shardscope.storage.files import Folder
from shardscope.storage.output import DiskFiles
from support.architectures import train, training
from support.browser import Tab, usually_on
from support.stored import Job, write_run


@usually_on("resnet")
def test_our_run_appears_after_another_tools_and_then_stays(open_tab, tmp_path, model):
    with SummaryWriter(tmp_path / "theirs") as writer:
        writer.add_scalar("loss", 1)
    tab = open_tab()
    expect(tab.message).to_contain_text("No runs yet")
    train(model.build, tmp_path / "ours", 2)
    expect(tab.labels).to_have_text(model.top)
    train(model.build, tmp_path / "later", 3)
    expect(tab.find("#run option")).to_have_text(["later", "ours", "theirs"])
    tab.page.reload()
    expect(tab.summary).to_contain_text("steps 1 to 2.")


@usually_on("encoder-decoder")
def test_a_deleted_run_is_missed_and_returned_to(open_tab, tmp_path, model):
    train(model.build, tmp_path / "other", 2)
    train(model.build, tmp_path / "run", 8)
    tab = open_tab(run="run", first=6, last=8)
    shutil.rmtree(tmp_path / "run")
    expect(tab.message).to_contain_text("There is no run run")
    train(model.build, tmp_path / "run", 3)
    expect(tab.summary).to_contain_text("steps 1 to 3.")
    expect(tab.notice).to_contain_text("run was deleted, and is being written anew")
    expect(tab.labels).to_have_text(model.top)
    assert tab.address["run"] == "run"


@usually_on("moe")
def test_a_resume_adjusts_the_zoom_and_an_old_link_keeps_its_attempt(
    open_tab, new_page, tmp_path, model
):
    train(model.build, tmp_path / "run", 30)
    tab = open_tab()
    tab.drag(model.head, 24, 29)
    tab.click(model.head, 3)
    link = tab.page.url
    train(model.build, tmp_path / "run", 12, start_step=10)
    expect(tab.summary).to_contain_text("steps 1 to 12.")
    expect(tab.notice).to_contain_text(
        "Attempt 2 is now shown, which begins at step 11. There are no"
    )
    expect(tab.find("#reset")).to_be_hidden()
    expect(tab.find(".plot canvas")).to_have_attribute("width", "12")

    colleague = Tab(new_page(), link.partition("#")[0])
    colleague.page.goto(link)
    tab.page.go_back()
    for own in (colleague, tab):
        expect(own.details).to_contain_text("At step 28")
        expect(own.notice).to_contain_text("This view is of attempt 1.")


@usually_on("deep")
def test_a_refresh_keeps_the_cursor_and_the_focus(open_tab, tmp_path, model):
    module = model.path[-1]
    with training(model.build, tmp_path / "run") as job:

        def refresh(faults=None):
            job.step(faults)
            expect(tab.find(".plot canvas")).to_have_attribute("width", str(job.number))

        job.until(20, {18: {module: 1e4}})
        tab = open_tab()
        tab.follow("spike")
        tab.press("ArrowLeft")
        refresh()
        expect(tab.tip).to_contain_text(f"{module}step 17:")
        tab.press("ArrowLeft")
        expect(tab.tip).to_contain_text(f"{module}step 16:")
        assert tab.is_in_view(".cursor")

        spike, close = tab.alerts.filter(has_text="spike"), tab.details.get_by_label("Close")
        spike.focus()
        refresh({model.head: float("nan")})
        expect(tab.alerts).to_have_count(2)
        expect(spike).to_be_focused()
        for control in (close, tab.find("#pattern")):
            control.focus()
            refresh()
            expect(control).to_be_focused()


def test_chosen_attempts_give_way_when_their_runs_are_written_anew(open_tab, tmp_path):
    for run in ("a", "b"):
        write_run(tmp_path / run, [1, 2, 3])
        write_run(tmp_path / run, [3, 4], start_step=2)
    tab = open_tab(run="a", attempt=2, other="b")
    expect(tab.find(".comparison")).to_contain_text("SAME: 2 rows over 4 steps")
    write_run(tmp_path / "b", [5], start_step=4)
    expect(tab.notice).to_have_text("b has a new attempt. The comparison stays with attempt 2.")
    for run, verdict in (("b", "DIFFERENT"), ("a", "SAME: 2 rows over 1 step")):
        shutil.rmtree(tmp_path / run)
        write_run(tmp_path / run, [7])
        expect(tab.notice).to_have_text(f"{run} was deleted, and is being written anew.")
        expect(tab.find(".comparison")).to_contain_text(verdict)
    assert "attempt" not in tab.address and tab.address["otherAttempt"] == "1"


def test_the_tab_names_the_steps_that_a_full_disk_has_cost(open_tab, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("no space")

    monkeypatch.setattr(DiskFiles, "max_held_bytes", 3000)
    job = Job(tmp_path / "run", strict=False)
    with job.monitor:
        job.train([1.0] * 5)
        with monkeypatch.context() as full_disk:
            full_disk.setattr(Folder, "append", refuse)
            job.train([1.0] * 30)
        job.train([1.0] * 2)
    with pytest.warns(UserWarning, match="dropped"):
        missing = 37 - len(shardscope.load(tmp_path / "run").steps)
    expect(open_tab().summary).to_contain_text(f"{missing} steps from 6 to {5 + missing}")


def test_the_notice_of_a_range_without_steps_goes_once_it_has_some(open_tab, tmp_path):
    job = Job(tmp_path / "run")
    with job.monitor:
        job.train([1.0] * 3)
        tab = open_tab(first=6, last=8)
        expect(tab.notice).to_have_text("There are no steps from 6 to 8, so all are shown.")
        job.train([1.0])
        expect(tab.summary).to_contain_text("steps 1 to 4.")
        expect(tab.notice).to_be_visible()
        job.train([1.0] * 3)
        expect(tab.notice).to_be_hidden()
