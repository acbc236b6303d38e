"""``notify=``: post each alert to a webhook, such as Slack's.

The URL is a secret. So no exception of urllib's is ever shown, since those quote it.
"""

from __future__ import annotations

import base64
import html
import json
import math
import os
import re
import time
import urllib.error
import urllib.parse
import urllib.request
from typing import Any

from shardscope.core.messages import NEXT_LINE, Messages, count_of, printable, printable_lines
from shardscope.core.report import Alert, Report
from shardscope.sinks.base import RunIdentity, Sink

URL_VARIABLE = "SHARDSCOPE_NOTIFY"
TENSORBOARD_VARIABLE = "SHARDSCOPE_TENSORBOARD_URL"
_USUAL_TENSORBOARD = "http://localhost:6006"

_TIMEOUT = 5.0
_RETRY_PAUSES = (0.25, 1.0)
_BURST = 10
_SECONDS_PER_POST = 60.0
"""After a burst, one post a minute. An endpoint that has failed is left alone as long."""
_MAX_TEXT = 3000
_MAX_NAME = 24
_MENTION = re.compile(r"@(?=(channel|here|everyone|all)\b)")


def parse_url(option: object) -> str | None:
    """Check the option ``notify``, or the environment's variable in its place."""
    source = "notify"
    if option is None:
        source, option = URL_VARIABLE, os.environ.get(URL_VARIABLE, "").strip() or False
    if option is False:
        return None
    url = option.strip() if isinstance(option, str) else ""
    try:
        parts = urllib.parse.urlsplit(url)
        is_good = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_good = False
    if not (is_good and re.fullmatch(r"[!-~]+", url)):
        raise ValueError(
            f"{source} must be a URL that starts with https:// or http://, with no quotes, spaces"
            " or other than ASCII characters. Its value is not shown, since it is a secret"
        )
    return url


def as_chat_text(text: str) -> str:
    """Escape a text, so that no name in it becomes a link or a mention."""
    return _MENTION.sub("@\u2060", html.escape(printable_lines(text), quote=False))


class Webhook:
    """One run's posts. Any rank may have to tell of the step that the job has died in."""

    def __init__(self, url: str, run: RunIdentity, messages: Messages) -> None:
        parts = urllib.parse.urlsplit(url)
        user, _, host = parts.netloc.rpartition("@")
        self._url = parts._replace(netloc=host).geturl()
        self._headers = {"Content-Type": "application/json", "User-Agent": "shardscope"}
        if user:
            credentials = base64.b64encode(urllib.parse.unquote_to_bytes(user)).decode()
            self._headers["Authorization"] = f"Basic {credentials}"
        self._run = run
        self._messages = messages

    def post(self, text: str, step: int, alert: Alert | None, *, may_retry: bool = True) -> bool:
        """Post a text with the link to a step in the tab. Returns whether it has arrived."""
        link = self._link(step, alert)
        name = printable(self._run.name)
        if len(name) > _MAX_NAME:  # A long path would fill a chat's preview.
            text = f"...{name[-_MAX_NAME:]}: {text[:_MAX_TEXT]}{NEXT_LINE}Run: {name}"
        else:
            text = f"{name}: {text[:_MAX_TEXT]}"
        content = {
            "text": f"{as_chat_text(text)}\n{link}",
            "mrkdwn": False,
            "run": self._run.name,
            "link": link,
            "alert": None if alert is None else alert.as_dict(),
        }
        problem, is_temporary = self._try(content)
        for pause in _RETRY_PAUSES if may_retry else ():
            if problem and is_temporary:
                time.sleep(pause)
                problem, is_temporary = self._try(content)
        if problem:
            self._messages.warn(
                f"notify: the webhook {problem}, so alerts may not reach it; training goes on, and"
                " they are in the log and the run",
                key="notify",
            )
        return not problem

    def _try(self, content: dict[str, Any]) -> tuple[str, bool]:
        """Post once. Returns what went wrong, if anything, and whether a retry may help."""
        try:
            request = urllib.request.Request(self._url, json.dumps(content).encode(), self._headers)
            urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT).close()
        except urllib.error.HTTPError as error:
            error.close()
            return f"has answered with HTTP {error.code}", error.code >= 500 or error.code == 429
        except Exception as error:
            cause = getattr(error, "reason", error)
            return f"cannot be reached ({type(cause).__name__})", True
        return "", False

    def _link(self, step: int, alert: Alert | None) -> str:
        """The tab finds the run by the id of its launch, whatever TensorBoard's logdir is."""
        view = {"launch": self._run.watch_id, "step": step}
        if alert is not None:
            view |= {"kind": alert.kind, "name": alert.name}
        items = {f"p.shardscope.{key}": value for key, value in view.items() if value != ""}
        address = os.environ.get(TENSORBOARD_VARIABLE, "").strip() or _USUAL_TENSORBOARD
        query = urllib.parse.urlencode(items, errors="replace", quote_via=urllib.parse.quote)
        return f"{address.partition('#')[0].rstrip('/')}/#shardscope&{query}"


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow a redirect without the post's body, and take that for success."""

    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


class NotifySink(Sink):
    """Posts the alerts that are not handled. Those beyond its rate are summed up in one post."""

    name = "notify"
    holds_reports = True
    is_branch = True

    def __init__(self, webhook: Webhook) -> None:
        self._webhook = webhook
        self._allowance = float(_BURST)
        self._allowance_as_of = time.monotonic()
        self._down_until = -math.inf
        self._first_held: Alert | None = None
        self._held = 0

    def wants(self, report: Report) -> bool:
        return bool(report.alerts)

    def write(self, report: Report) -> None:
        for alert in report.alerts:
            if not alert.handled:
                self._first_held = self._first_held or alert
                self._held += 1
                self.wait()

    def wait(self) -> None:
        now = time.monotonic()
        earned = (now - self._allowance_as_of) / _SECONDS_PER_POST
        self._allowance, self._allowance_as_of = min(self._allowance + earned, _BURST), now
        if self._allowance >= 1 and now >= self._down_until:
            self._post_held(may_retry=True)

    def flush(self, is_failing: bool) -> None:
        if is_failing and time.monotonic() >= self._down_until:
            self._post_held(may_retry=True)

    def close(self) -> None:
        self._post_held(may_retry=time.monotonic() >= self._down_until)

    def _post_held(self, may_retry: bool) -> None:
        alert = self._first_held
        if alert is None:
            return
        text = str(alert)
        if self._held > 1:
            text = f"{count_of(self._held, 'alert')} were held back. The first: {text}"
        self._allowance -= 1
        if self._webhook.post(text, alert.step, alert, may_retry=may_retry):
            self._first_held, self._held = None, 0
        else:
            self._down_until = time.monotonic() + _SECONDS_PER_POST
