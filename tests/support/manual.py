"""The manual's pages, and the code in them."""

import pathlib
import re
from unittest import mock

import shardscope

ROOT = pathlib.Path(__file__).parents[2]
USER_PAGES = sorted((ROOT / "docs").glob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *USER_PAGES, *sorted((ROOT / "docs/internals").glob("*.md"))]


def blocks_of(page, language="python"):
    return re.findall(rf"(?ms)^```(?:{language})\n(.*?)^```", page.read_text())


def block_with(words):
    """The one Python block of the manual that has these words."""
    [code] = [code for page in PAGES for code in blocks_of(page) if words in code]
    return code


def run_block(words, **names):
    """Run that block with the names that it assumes. Return all its names, and any ``monitor``."""
    watch = shardscope.watch

    def keep_monitor(*args, **options):
        names["monitor"] = watch(*args, **options)
        return names["monitor"]

    names["shardscope"] = shardscope
    with mock.patch("shardscope.watch", keep_monitor):
        exec(block_with(words), names)
    return names
