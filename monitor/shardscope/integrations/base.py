"""What all integrations share: their options, starting the monitor, and ``stop_on``."""

from __future__ import annotations

import atexit
import inspect
import os
import sys
from collections.abc import Mapping
from typing import Any

from shardscope.adapters.groups import world
from shardscope.alerts import rules
from shardscope.core.layout import UnsupportedLayout
from shardscope.core.messages import logger
from shardscope.core.patterns import list_of_strings
from shardscope.monitor import Monitor, watch
from shardscope_hooks.attachments import stand_in


class Integration:
    """One trainer's monitor. A subclass calls these methods from that trainer's own events."""

    def __init__(self, options: Mapping[str, Any], if_unused: str) -> None:
        """``if_unused`` says what to do, in the warning at exit that training never began."""
        check_option_names(options)
        self._options = dict(options)
        self._stop_on = _rules_to_stop_on(self._options.pop("stop_on", None), options)
        self._never_watched = _NeverWatchedWarning(if_unused)
        self._is_stopping = False
        self.monitor: Monitor | None = None
        """The monitor, once training has begun. It stays None if the model cannot be watched."""

    def _start_monitor(self, model: Any, optimizer: Any, **defaults: Any) -> Monitor | None:
        """Call ``watch``, with the trainer's ``defaults`` for the options that were not given.

        A bad option raises. A model that cannot be watched costs the charts, and not the job.
        """
        self._never_watched.cancel()
        self._close_monitor()  # An earlier run may have ended in an exception.
        self.monitor = None
        self._is_stopping = False
        try:
            self.monitor = watch(model, optimizer, **{**defaults, **self._options})
        except (UnsupportedLayout, ConnectionError) as error:
            self._train_unwatched(error)
        except (ValueError, OSError):
            raise
        except Exception as error:  # A release of the trainer that the adapters do not know.
            self._train_unwatched(error)
        return self.monitor

    def _train_unwatched(self, error: Exception) -> None:
        """Say why the model cannot be watched, or under ``strict`` raise that."""
        self._never_watched.cancel()
        if self._options.get("strict"):
            raise error
        warn_on_rank_0(f"nothing is watched, and training goes on: {error}")

    def _should_stop(self) -> bool:
        """Whether a rule of ``stop_on`` has raised an alert. All ranks ask after each step, and
        get the same answer. A handled alert, such as an fp16 overflow, stops nothing.
        """
        if self.monitor is None or not self._stop_on or self._is_stopping:
            return self._is_stopping
        for alert in self.monitor.new_alerts():
            if alert.rule in self._stop_on and not alert.handled:
                self._is_stopping = True
                warn_on_rank_0(f"training stops, as stop_on asks, for {alert}")
                break
        return self._is_stopping

    def _close_monitor(self) -> None:
        if self.monitor is not None:
            self.monitor.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "monitor": None}  # Trainers send their callbacks to other processes.


def warn_on_rank_0(text: str) -> None:
    """Give a warning that every rank would give, once for the job."""
    if world()[0] == 0:
        logger.warning("shardscope: %s", text)


def check_option_names(options: Mapping[str, Any]) -> None:
    """Catch a misspelt option where it is written, and not once training starts."""
    parameters = inspect.signature(watch).parameters.values()
    known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    known.append("stop_on")
    for name in options:
        if name not in known:
            raise TypeError(f"there is no option {name!r}; choose from {', '.join(known)}")


def _rules_to_stop_on(stop_on: object, options: Mapping[str, Any]) -> frozenset[str]:
    if stop_on is None:
        return frozenset()
    names = list_of_strings("stop_on", stop_on)
    running = rules.parse(options.get("alerts", True))
    for name in names:
        if name not in running:
            advice = f"choose from {', '.join(running)}" if running else "leave alerts= on"
            raise ValueError(f"stop_on names {name!r}, which is not a rule that is on; {advice}")
    return frozenset(names)


class _NeverWatchedWarning:
    """Says at exit that an integration has watched nothing, unless it is cancelled first."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._pid = os.getpid()
        atexit.register(self._warn)

    def cancel(self) -> None:
        atexit.unregister(self._warn)

    def __reduce__(self) -> tuple[Any, ...]:
        self.cancel()  # The integration is sent to other processes, which do the training.
        return stand_in(["cancel"])

    def _warn(self) -> None:
        has_failed = hasattr(sys, "last_value")  # Its traceback says why nothing was trained.
        is_first_rank = os.environ.get("RANK", "0") == "0"
        if is_first_rank and os.getpid() == self._pid and not has_failed:
            logger.warning("shardscope: nothing was watched: %s", self._text)
