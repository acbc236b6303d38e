"""The commands and the TensorBoard tab, on a made-up run of 2,000 rows x 10,000 steps."""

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
from shardscope.core.statistics import DEFAULT
from shardscope.core.table import RowValues, Table
from shardscope.storage.charts import Charts
from shardscope.storage.files import Folder
from shardscope.storage.writer import RunWriter
from shardscope_hooks import fields as f

LAYERS, SPIKE_LAYER = 80, 57


def write_run(logdir, steps):
    modules = [
        f"layers.{n}{part}"
        for n in range(LAYERS)
        for part in (*(f".part{i}" for i in range(6)), "")
    ]
    weights = [f"layers.{n}.part{i}.weight" for n in range(LAYERS) for i in range(6)][:440]
    rows = tuple(
        Row(kind, name, "bfloat16")
        for kind, names in [
            ("weight", weights),
            ("activation", modules),
            ("activation_grad", modules[::-1]),
            ("weight_grad", weights[::-1]),
        ]
        for name in names
    )
    writer = RunWriter(
        Folder.for_writing(str(logdir)), RankGrid(1, 1, 1, 1, ((0,),)), False, Messages(strict=True)
    )
    tags, rng, table = (
        Tags(rows, DEFAULT),
        np.random.default_rng(0),
        Table.blank(f.scalar_fields(moments=False), len(rows)),
    )
    table[f.COUNT] = 2**24
    charted = Charts(None).select(rows, table)
    for step in range(1, steps + 1):
        rms = np.linspace(1, 3, len(rows)) * (1 + step / steps) * rng.lognormal(0, 0.05, len(rows))
        rms[
            rows.index(Row("activation", f"layers.{SPIKE_LAYER}", "bfloat16"))
            if step == steps * 2 // 3
            else []
        ] = 1234.5
        table[f.SUM], table[f.SQUARES] = rms * rng.normal(0, 4e3, len(rows)), rms**2 * 2**24
        table[f.MAX] = table[f.NEGMIN] = (5 * rms).astype(np.float32)
        table[f.ZEROS] = rng.integers(100, size=len(rows))
        whole = RowValues.without_vectors(table)
        writer.write(step, time.time(), tags, charted, whole, ())
    print(
        f"\n{len(rows):,} rows x {steps:,} steps:"
        f" {sum(file.stat().st_size for file in logdir.iterdir()) / 1e6:.0f} MB"
    )


def command(*words):
    start = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([sys.executable, "-m", "shardscope", *map(str, words)], **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    print(
        f"shardscope {words[0]:10}{time.perf_counter() - start:6.1f} s"
        f"{usage.ru_maxrss / 1e3:7.0f} MB"
    )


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
        print(f"{'memory added to the server':32}{megabytes(server, 'VmHWM') - before:6.0f} MB")
    finally:
        server.terminate()
        server.wait()


def use_tab(page, steps):
    frame = page.frame_locator("iframe[src*=shardscope]")
    settled = """async () => {
        while (!document.querySelector("body:not([aria-busy]) .label")) {
            await new Promise((done) => setTimeout(done, 5));
        }
    }"""

    def timed(name, action):
        start = time.perf_counter()
        action()
        frame.locator("body").evaluate(settled)
        print(f"{name:32}{time.perf_counter() - start:6.2f} s")

    def near_spike(shift=0):
        box = frame.locator(".plot canvas").first.bounding_box()
        return box["x"] + box["width"] * 2 / 3 + shift, box["y"] + box["height"] * (
            SPIKE_LAYER + 0.5
        ) / LAYERS

    def drag():
        page.mouse.move(*near_spike(-6))
        page.mouse.down()
        page.mouse.move(*near_spike(6))
        page.mouse.up()

    timed("first picture", lambda: page.evaluate("location.hash = 'shardscope'"))
    tips = set()
    for shift in range(-4, 5):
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
        ("all", "yes"),
    ]:
        timed(
            f"{menu} = {choice}", lambda m=menu, v=choice: frame.locator(f"#{m}").select_option(v)
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as folder:
        logdir = pathlib.Path(folder)
        write_run(logdir, steps)
        command("report", logdir)
        command("compare", logdir, logdir)
        command("export", logdir, "--stat", "norm")
        tab(logdir, steps)


if __name__ == "__main__":
    main()
