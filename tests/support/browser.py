"""The tab in a browser, as a user sees and works it."""

import os
import urllib.parse

import pytest
from playwright.sync_api import expect

from support.architectures import ARCHITECTURES

PREFIX = "p.shardscope."


def usually_on(name):
    """For a test that does not depend on the model's shape. ``TAB_MODELS=all`` runs it on each."""
    names = list(ARCHITECTURES) if os.environ.get("TAB_MODELS") == "all" else [name]
    return pytest.mark.parametrize("name", names)


class Tab:
    def __init__(self, page, url, **view):
        self.page = page
        self.find = page.frame_locator("iframe[src*=shardscope]").locator
        self.tip, self.summary = self.find(".tip"), self.find(".summary")
        self.message, self.notice = self.find(".message"), self.find(".notice")
        self.labels, self.alerts = self.find(".label"), self.find(".alerts button")
        self.details = self.find("#details")
        items = [f"&{PREFIX}{key}={urllib.parse.quote(str(own))}" for key, own in view.items()]
        page.goto(f"{url}#shardscope{''.join(items)}")
        self.settle()

    def settle(self):
        expect(self.find("body:not([aria-busy]) header")).to_be_visible()

    def choose(self, **choices):
        for key, value in choices.items():
            if key == "pattern":
                self.find("#pattern").fill(value)
            else:
                self.find(f"#{key}").select_option(str(value))
            self.settle()

    def toggle(self, *names):
        for name in names:
            self.find("button.label").nth(self._openable().index(name)).click()
            self.settle()

    def follow(self, text):
        self.alerts.filter(has_text=text).first.click()
        expect(self.find(".scroller")).to_be_focused()
        self.settle()

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
            self.settle()

    @property
    def lines(self):
        return self.labels.all_text_contents()

    @property
    def address(self):
        items = urllib.parse.parse_qsl(
            urllib.parse.urlsplit(self.page.evaluate("location.href"))[4]
        )
        return {key.removeprefix(PREFIX): value for key, value in items if key.startswith(PREFIX)}

    @property
    def columns(self):
        return self.find(".plot canvas").evaluate("canvas => canvas.width")

    def point(self, name, share):
        """Move the mouse to a line, at a share of the step axis."""
        label = self.labels.nth(self._place_of(name))
        label.scroll_into_view_if_needed()
        line, plot = label.bounding_box(), self.find(".plot").bounding_box()
        self.page.mouse.move(plot["x"] + share * plot["width"], line["y"] + line["height"] / 2)

    def hover(self, name, column):
        self.point(name, (column + 0.5) / self.columns)

    def click(self, name, column):
        self.hover(name, column)
        self.page.mouse.down()
        self.page.mouse.up()
        self.settle()

    def drag(self, name, first, last):
        self.hover(name, first)
        self.page.mouse.down()
        self.hover(name, last)
        self.page.mouse.up()
        self.settle()

    def colours(self, name):
        """Of each of a line's cells."""
        script = """(canvas, line) =>
            [...canvas.getContext("2d").getImageData(0, line, canvas.width, 1).data]"""
        data = self.find(".plot canvas").evaluate(script, self._place_of(name))
        return ["rgb({}, {}, {})".format(*data[at : at + 3]) for at in range(0, len(data), 4)]

    def key(self, label):
        """The colour that the legend gives for zero, NaN and the like."""
        swatch = self.find(".key", has_text=label).locator(".swatch")
        return swatch.evaluate("node => getComputedStyle(node).backgroundColor")

    def is_in_view(self, selector):
        """Whether nothing of it is scrolled away, or beyond the window."""
        box, window = self.find(selector).bounding_box(), self.find(".scroller").bounding_box()
        bottom = min(window["y"] + window["height"], self.find(".axis").bounding_box()["y"])
        return window["y"] <= box["y"] and box["y"] + box["height"] <= bottom

    def download(self, button):
        with self.page.expect_download() as started:
            self.find(button).click()
        return started.value

    def _openable(self):
        return self.find("button.label").all_text_contents()

    def _place_of(self, name):
        """An open module's output has the name of its heading, and comes after it."""
        return max(place for place, line in enumerate(self.lines) if line == name)
