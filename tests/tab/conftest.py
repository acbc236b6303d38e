"""A real browser, and a real TensorBoard with runs of each architecture."""

import math
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.architectures import ARCHITECTURES, COLLAPSE, NAN, SPIKE, STEPS, train
from support.browser import Tab
from support.tensorboard import tensorboard

LAPTOP = {"width": 1280, "height": 650}


@pytest.fixture(scope="session")
def browser():
    names = ["chromium", "chromium-browser", "google-chrome"]
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, names)), None)
    if path is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not on PATH; install it, or set CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=["--disable-background-networking"]
        )


@pytest.fixture
def new_page(browser):
    """Each has a history of its own, like a colleague's browser."""
    expect.set_options(timeout=120_000)
    pages, problems = [], []

    def note(error):
        if "shardscope" in (error.stack or ""):
            problems.append(error)

    def make():
        page = browser.new_page(viewport=LAPTOP)
        page.set_default_timeout(120_000)
        page.on("pageerror", note)
        page.on("dialog", problems.append)
        pages.append(page)
        return page

    yield make
    for page in pages:
        page.close()
    assert not problems


@pytest.fixture
def page(new_page):
    return new_page()


@pytest.fixture(params=ARCHITECTURES)
def name(request):
    return request.param


@pytest.fixture
def model(name):
    return ARCHITECTURES[name]


@pytest.fixture(scope="session")
def incidents(tmp_path_factory):
    """For each architecture, a run in which three steps go wrong, and a short one without them."""
    root = tmp_path_factory.mktemp("incidents")
    for name, model in ARCHITECTURES.items():
        module = model.path[-1]
        faults = {COLLAPSE: {module: 0.0}, SPIKE: {module: 1e4}, NAN: {model.head: math.nan}}
        train(model.build, root / name, STEPS, faults)
        train(model.build, root / f"{name}-healthy", 5)
    return root


@pytest.fixture(scope="session")
def incidents_url(incidents):
    with tensorboard(incidents) as url:
        yield url


@pytest.fixture
def incident(page, incidents_url, name):
    """The tab, on an architecture's run that goes wrong."""
    return Tab(page, incidents_url, run=name)


@pytest.fixture
def open_tab(page, tmp_path):
    """Opens the tab on what the test writes to ``tmp_path``."""
    with tensorboard(tmp_path) as url:
        yield lambda **view: Tab(page, url, **view)
