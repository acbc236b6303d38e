"""The alerts as TensorBoard's Text tab shows them. It knows nothing of attempts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from shardscope.core.report import Alert
from shardscope.storage.files import Folder
from shardscope.storage.format import RunError
from shardscope.storage.reader import Store


class AlertTexts(NamedTuple):
    attempt: int | None = None
    """The number of the one that is being written, if it is known."""
    follows_alerts: bool = False
    """Whether an earlier attempt has any."""

    @classmethod
    def of_next_attempt(cls, folder: Folder) -> AlertTexts:
        try:
            store = Store(folder.location)
            store.refresh()
            earlier = store.attempts.values()
        except (OSError, RunError):
            return cls(None, follows_alerts=True)
        return cls(len(earlier) + 1, any(attempt.alert_count for attempt in earlier))

    def lines(self, step: int, alerts: Sequence[Alert], is_first_step: bool) -> list[str]:
        """A text at an attempt's first step makes TensorBoard drop those of that step and later."""
        name = "a new attempt" if self.attempt is None else f"attempt {self.attempt}"
        lines = []
        if is_first_step and self.follows_alerts:
            lines.append(
                f"{name} begins at step {step}. The alerts of the steps that it replaces are in the"
                " shardscope tab, under their own attempt."
            )
        return lines + [f"{name}, {alert}" for alert in alerts]
