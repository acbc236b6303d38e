"""The commands and the TensorBoard tab, on made-up runs of two lengths, ten times apart."""

import argparse
import os
import pathlib
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request

import numpy as np
from playwright.sync_api import sync_playwright

from shardscope.core.grid import RankGrid
from shardscope.core.messages import Messages
from shardscope.core.report import Tags
from shardscope.core.rows import Row
from shardscope.core.settings import Settings
from shardscope.core.statistics import DEFAULT
from shardscope.core.table import RowValues, Table
from shardscope.sinks.charts import Charts
from shardscope.storage.files import Folder
from shardscope.storage.writer import RunWriter
from shardscope_hooks import fields as f

LAYERS, SPIKE_LAYER = 80, 57
LONGEST = 500_000

# It prints the bytes that it has read, as Linux counts them. NumPy would import `numpy.ma` in the
# middle of `load`, and those 0.4 MB are no part of the run.
LOAD_ONE_VALUE = """
import sys, numpy.ma, shardscope.run
def bytes_read():
    return int(open("/proc/self/io").read().split()[1])
before = bytes_read()
shardscope.load(sys.argv[1], names="layers.3", kinds="activation", steps=[int(sys.argv[2])])
print(bytes_read() - before)
"""
# All that the server does for the first picture. The browser's part does not depend on the run.
FIRST_PICTURE = """
import sys
from shardscope.plugin.routes import Routes
from shardscope.plugin.runs import Runs
routes = Routes(Runs(sys.argv[1], ""))
query = {"run": ".", "kind": "activation", "stat": "rms", "columns": "1000", "relative": "yes"}
assert routes.run(query)["count"] and routes.heatmap(query)["lines"]
"""


def made_up_rows(count):
    parts = [f".part{n}" for n in range(-(-count // (4 * LAYERS)))]
    modules = [f"layers.{n}{part}" for n in range(LAYERS) for part in (*parts[1:], "")]
    weights = [f"layers.{n}{part}.weight" for n in range(LAYERS) for part in parts]
    weights = weights[: count // 2 - len(modules)]
    by_kind = {
        "weight": weights,
        "activation": modules,
        "activation_grad": modules[::-1],
        "weight_grad": weights[::-1],
    }
    return tuple(Row(kind, name, "bfloat16") for kind, names in by_kind.items() for name in names)


def write_run(logdir, rows, steps):
    """With the product's own writer, and the default charts. Returns its size in bytes."""
    grid = RankGrid(1, 1, 1, 1, ((0,),))
    writer = RunWriter(Folder(logdir), "0", grid, Messages(strict=True), moments=False)
    tags, rng = Tags(rows, np.arange(len(rows)), DEFAULT), np.random.default_rng(0)
    table = Table.blank(f.scalar_fields(moments=False), len(rows))
    table[f.COUNT] = 2**24
    is_activation = np.array([row.kind == "activation" for row in rows])
    table[f.FIRST_CALL][is_activation] = 1 + np.arange(is_activation.sum())
    charted = Charts(None).select(tags, table, Settings())
    for step in range(1, steps + 1):
        rms = np.linspace(1, 3, len(rows)) * (1 + step / steps) * rng.lognormal(0, 0.05, len(rows))
        if step == steps * 2 // 3:
            rms[rows.index(Row("activation", f"layers.{SPIKE_LAYER}", "bfloat16"))] = 1234.5
        table[f.SUM], table[f.SQUARES] = rms * rng.normal(0, 4e3, len(rows)), rms**2 * 2**24
        table[f.MAX] = table[f.NEGMIN] = (5 * rms).astype(np.float32)
        table[f.ZEROS] = rng.integers(100, size=len(rows))
        writer.write(step, time.time(), tags, charted, RowValues.without_vectors(table), ())
    writer.close()
    os.sync()
    size = sum(file.stat().st_size for file in logdir.rglob("*"))
    index = sum(file.stat().st_size for file in logdir.glob("*/*"))
    print(
        f"\n{len(rows):,} rows x {steps:,} steps: {size / 1e6:,.0f} MB, of which the index and the"
        f" summaries are {index / size:.1%}"
    )
    return size


def python(name, *words, tries=1):
    """Returns the seconds and megabytes of its fastest try, and what it has printed."""
    results = []
    for _ in range(tries):
        with tempfile.TemporaryFile() as output:
            start = time.perf_counter()
            command = [sys.executable, *map(str, words)]
            process = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0
            output.seek(0)
            results.append(((time.perf_counter() - start, usage.ru_maxrss / 1e3), output.read(100)))
    (seconds, memory), _ = min(results)
    print(f"{name:32}{seconds:6.2f} s{memory:7.0f} MB")
    return min(results)


def shardscope(*words, tries=1):
    return python(f"shardscope {words[0]}", "-m", "shardscope", *words, tries=tries)[0]


def megabytes(process, field):
    status = pathlib.Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition(field + ":")[2].split()[0]) / 1e3


def wait_until_loaded(url, steps):
    query = "/data/plugin/scalars/scalars?run=.&tag=model/weight.norm"
    while True:
        try:
            if f", {steps}, " in urllib.request.urlopen(url + query).read().decode():
                return
        except OSError:
            pass
        time.sleep(0.5)


def tab(logdir, steps):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = [
        "-m",
        "tensorboard.main",
        "--logdir",
        logdir,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    server = subprocess.Popen([sys.executable, *words], stderr=subprocess.DEVNULL)
    try:
        wait_until_loaded(f"http://127.0.0.1:{port}", steps)
        before = megabytes(server, "VmRSS")
        with sync_playwright() as playwright:
            path = os.environ.get("CHROMIUM") or shutil.which("chromium")
            browser = playwright.chromium.launch(
                executable_path=path, args=["--disable-background-networking"]
            )
            page = browser.new_page(viewport={"width": 1440, "height": 900})
            page.goto(f"http://127.0.0.1:{port}/#text")
            page.wait_for_timeout(3000)
            use_tab(page, steps)
        added = megabytes(server, "VmHWM") - before
        print(f"{'memory added to the server':32}{added:6.0f} MB")
    finally:
        server.terminate()
        server.wait()


def use_tab(page, steps):
    frame = page.frame_locator("iframe[src*=shardscope]")
    wait_for = """async (body, selector) => {
        while (!document.querySelector(selector)) {
            await new Promise((done) => setTimeout(done, 5));
        }
    }"""

    def timed(name, action):
        start = time.perf_counter()
        action()
        frame.locator("body").evaluate(wait_for, ".heatmap:not(.outdated) .label")
        picture = time.perf_counter() - start
        frame.locator("body").evaluate(wait_for, "body:not([aria-busy])")
        print(
            f"{name:32}{picture:6.2f} s, and {time.perf_counter() - start:.2f} s with the context"
        )

    def near_spike(shift=0):
        label = frame.locator(".label").nth(SPIKE_LAYER)
        label.scroll_into_view_if_needed()
        line, plot = label.bounding_box(), frame.locator(".plot").bounding_box()
        return plot["x"] + plot["width"] * 2 / 3 + shift, line["y"] + line["height"] / 2

    def drag():
        page.mouse.move(*near_spike(-6))
        page.mouse.down()
        page.mouse.move(*near_spike(6))
        page.mouse.up()

    timed("first picture", lambda: page.evaluate("location.hash = 'shardscope'"))
    tips = set()
    for shift in range(-12, 13):
        page.mouse.move(*near_spike(shift))
        tips.add(frame.locator(".tip div").inner_text())
    assert f"step {steps * 2 // 3}: rms 1234.5" in tips, tips
    timed("zoom", drag)
    timed("zoom out", lambda: frame.locator("#reset").dispatch_event("click"))
    for menu, choice in [
        ("stat", "max"),
        ("relative", "yes"),
        ("stat", "rms"),
        ("kind", "weight_grad"),
        ("kind", "activation"),
        ("worst", "yes"),
        ("all", "yes"),
    ]:
        timed(
            f"{menu} = {choice}", lambda m=menu, v=choice: frame.locator(f"#{m}").select_option(v)
        )


def measure(rows, steps, *, reads_all):
    with tempfile.TemporaryDirectory() as folder:
        logdir = pathlib.Path(folder)
        size = write_run(logdir, rows, steps)
        costs = {}
        costs["one row of one step"], read = python(
            "one row of one step", "-c", LOAD_ONE_VALUE, logdir, steps // 2, tries=5
        )
        print(f"{'  it has read':32}{int(read) / 1e6:6.2f} MB, or {int(read) / size:.3%}")
        costs["shardscope report"] = shardscope("report", logdir, tries=5)
        name = "the tab's server, from its start"
        costs[name] = python(name, "-c", FIRST_PICTURE, logdir, tries=5)[0]
        tab(logdir, steps)
        if reads_all:
            shardscope("compare", logdir, logdir)
            shardscope("export", logdir, "--stat", "norm", "-o", os.devnull)
            shardscope("index", logdir)
        return costs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000)
    parser.add_argument("--steps", type=int, default=10_000, help="it takes 350 kB of disk a step")
    options = parser.parse_args()
    rows, steps = made_up_rows(options.rows), options.steps
    short, long = measure(rows, steps // 10, reads_all=True), measure(rows, steps, reads_all=False)
    print(f"\nExtrapolated to {LONGEST:,} stored steps, in a straight line that does not fall")
    for name in long:
        growth = np.maximum(np.subtract(long[name], short[name]), 0) / (steps - steps // 10)
        seconds, memory = long[name] + growth * (LONGEST - steps)
        print(f"{name:32}{seconds:6.2f} s{memory:7.0f} MB")


if __name__ == "__main__":
    main()
