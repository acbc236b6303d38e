"""Change the options of a running monitor, between two steps."""

from __future__ import annotations

import collections
import dataclasses
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from shardscope import options as options_
from shardscope.adapters.base import all_nodes
from shardscope.adapters.optimizers import check_kinds
from shardscope.adapters.torch.adapter import has_compiled_part
from shardscope.capture.context import Context, Extension
from shardscope.capture.step.state import Step
from shardscope.core import kinds
from shardscope.core.settings import Request, Settings
from shardscope.options import Options

_NEEDS_HOOKS = (
    "{} cannot be added now: the model has compiled code or CUDA graphs, which run only the hooks"
    " that they were built with. Name it in watch(), with a long interval as in"
    " every={{'attention_logit': 10**9, '*': 10}}, and configure only every="
)
_FIXED_IN_GRAPHS = (
    "a CUDA graph has been captured, and measures only what it did then. You can still change"
    " every=, drop kinds, and add 'weight', 'update' or optimizer state; set the rest in watch()"
)
_RENUMBERED = (
    "a pattern picks layers by number, but the order of the pipeline's stages was not known in"
    " watch(); give watch() group=shardscope.ProcessGroup(pp_degree=...), or use no layer numbers"
)


class Peers(NamedTuple):
    """How a change of the settings reaches beyond this rank."""

    read_names: Callable[[], Collection[str]]
    """Gives the names of the modules and weights of all ranks."""
    send: Callable[[Request], None]
    """Has all ranks take a request at one step."""


class Configuration(Extension):
    """Checks each change of the settings, and makes it once the open step has ended."""

    def __init__(
        self, context: Context, peers: Peers, update_extensions: Callable[[bool], None]
    ) -> None:
        """``update_extensions`` is the session's, and is told whether to hook the modules anew."""
        super().__init__(context)
        self._peers = peers
        self._update_extensions = update_extensions
        self._training_thread = threading.get_ident()
        self.latest = context.options
        """The options with every change so far, even one that waits for the open step to end."""
        self.outcomes: dict[str, Settings | str] = {}
        """What each named request has led to, or why it has changed nothing after all."""
        self._hooked = context.options
        """The options that the hooks on the modules were attached for."""
        self._due: collections.deque[Request | Settings] = collections.deque()
        self._changes_seen = 0

    def configure(self, changes: Mapping[str, Any]) -> None:
        """Make a change that the program has asked for. Raises ``ValueError`` for a bad one."""
        options = self.checked(self.latest, changes)
        if threading.get_ident() != self._training_thread:  # Such as that of on_report.
            plain = options.settings.as_options()
            self.request(Request("", {option: plain[option] for option in changes}))
        elif options.settings.as_options() != self.latest.settings.as_options():
            self.latest = options
            # An open step keeps the interval that it began with, but all else waits for its end.
            if self.context.steps.open_step is None or not self._measures_other_things():
                self._apply()

    def request(self, request: Request) -> None:
        """Have a checked change made on all ranks, between two steps. Any thread may ask."""
        if self.context.view.grid.size == 1:
            self._due.append(request)
        else:
            self._peers.send(request)

    def checked(self, base: Options, changes: Mapping[str, Any]) -> Options:
        """The options after a change, unless it raises ``ValueError``. Any thread may ask."""
        context = self.context
        options = base.with_changes(changes)
        options = options_.without_prefixes(options, context.frameworks.wrapper_prefixes())
        if "kinds" in changes:
            check_kinds(options.kinds, options.state_kinds, context.frameworks.optimizers)
        if changes.keys() - {"every", "kinds"}:
            options.check_patterns(self._peers.read_names())
            place = context.steps.feedback.place
            if options.has_numbered_patterns and place is not None and place.chunks:
                raise ValueError(_RENUMBERED)
        unhooked = self._first_unhooked(options) if changes.keys() - {"every"} else None
        if unhooked is not None and self._has_fixed_hooks():
            raise ValueError(_NEEDS_HOOKS.format(unhooked))
        if context.switch.has_captured_graph and not _fits_graphs(options, base):
            raise ValueError(_FIXED_IN_GRAPHS)
        return options

    def post_step(self, step: Step) -> None:
        steps = self.context.steps
        if steps.is_closed:
            return
        for change in steps.feedback.settings_changes[self._changes_seen :]:
            if change.first_count > steps.counter.next_count(steps.feedback.calibration):
                break
            self._changes_seen += 1
            self._due.append(change.what)
        while self._due:
            what = self._due.popleft()
            if isinstance(what, Request):
                self._take_request(what)
            else:
                self._catch_up(what)
        if self.latest is not self.context.options:
            self._apply()

    def _take_request(self, request: Request) -> None:
        try:
            options = self.latest.with_changes(request.changes_to(self.latest.settings))
        except ValueError as error:  # The program has changed the kinds since it was checked.
            self.outcomes[request.name] = str(error)
            self.context.messages.warn_for_run(f"a change of the settings is not made: {error}")
            return
        self.latest = options_.without_prefixes(options, self.context.frameworks.wrapper_prefixes())
        self._apply()
        self.outcomes[request.name] = self.latest.settings

    def _catch_up(self, newest: Settings) -> None:
        """Take the settings of the rank that was ahead, unless this rank has newer ones by now."""
        held = self.latest.settings
        if newest.fingerprint == held.fingerprint:
            # The other ranks take the evidence for their new rows only now, and need this one's.
            self._follow_options(replace_hooks=False)
        elif newest.revision >= held.revision:
            options = self.latest.with_changes(newest.as_options())
            self.latest = dataclasses.replace(options, revision=newest.revision)

    def _apply(self) -> None:
        context, steps = self.context, self.context.steps
        measures_other_things = self._measures_other_things()
        first_step = steps.next_number()
        if steps.open_step is not None:
            first_step += 1
        self.latest = dataclasses.replace(self.latest, first_step=first_step)
        context.options = steps.counter.options = self.latest
        context.switch.follow_interval()
        if not measures_other_things:
            return

        needs_other_hooks = _module_hooks_key(self.latest) != _module_hooks_key(self._hooked)
        replace_hooks = needs_other_hooks and not self._has_fixed_hooks()
        unhooked = self._first_unhooked(self.latest)
        if replace_hooks:
            self._hooked = self.latest
        elif unhooked is not None:  # The rank that has checked the change runs no compiled code.
            context.messages.warn(_NEEDS_HOOKS.format(unhooked))
        self._follow_options(replace_hooks)

    def _follow_options(self, replace_hooks: bool) -> None:
        # With several optimizers, a step's first passes may have run before the last one ended.
        if self.context.steps.open_step is not None:
            self.context.steps.drop_measurements()
        self.context.follow_options()
        self._update_extensions(replace_hooks)

    def _measures_other_things(self) -> bool:
        """Whether the change that waits is of more than the intervals."""
        new, old = self.latest.settings, self.context.options.settings
        return new.fingerprint_with(new.kinds) != old.fingerprint_with(old.kinds)

    def _has_fixed_hooks(self) -> bool:
        context = self.context
        if context.switch.has_hooks_in_graphs():
            return True
        # Code that was compiled while it had none of our hooks has not shown itself.
        has_run = context.steps.counter.has_stepped
        return has_run and any(map(has_compiled_part, context.frameworks.chunks))

    def _first_unhooked(self, options: Options) -> str | None:
        """A kind or a module that these options need a hook for, and that has none."""
        wanted = [kind for kind in options.asked_for_kinds if not kinds.belongs_to_weight(kind)]
        for kind in wanted:
            if kind not in self._hooked.kinds:
                return f"the kind {kind!r}"
        for node in all_nodes(self.context.frameworks.chunks) if wanted else ():
            name = self.context.name_of(node)
            if options.hooks_module(name) and not self._hooked.hooks_module(name):
                return f"the module {name!r}"
        return None


def _module_hooks_key(options: Options) -> object:
    """The part of the options that decides which modules have which hooks."""
    hooked_kinds = {kind for kind in options.kinds if not kinds.belongs_to_weight(kind)}
    return hooked_kinds, options.settings.selection


def _fits_graphs(new: Options, old: Options) -> bool:
    """Whether the launches that a CUDA graph has captured can serve the new options."""
    for kind in set(new.asked_for_kinds).difference(old.kinds):
        if kind == kinds.WEIGHT_GRAD or not kinds.belongs_to_weight(kind):
            return False
    return new.settings.fingerprint_with() == old.settings.fingerprint_with()
