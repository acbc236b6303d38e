"""Put off the default action of SIGTERM, which is to die at once, until the monitors have written.

A job's own handler is left alone, whether it is installed before this one or after. Python runs
handlers only on the main thread, which may be blocked in a collective for good. So a thread of
ours learns of the signal through Python's wake-up descriptor, and ends the process itself.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import functools
import os
import select
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from shardscope.core.waiting import wait_until

MAX_DELAY = 3.0
"""The process dies after so many seconds, whatever has been written."""

Callback = Callable[[], threading.Event]
"""A function that starts its work without blocking, and sets the event when that is done."""

_SIGNAL = bytes([signal.SIGTERM])
_LOOK_AGAIN = b"\0"


class _LikeDefault(int):
    """A handler that ``signal.signal`` and ``signal.getsignal`` report as ``SIG_DFL``.

    Frameworks call the handler that they replace, unless it is the default. They must not call
    this one, since it would end a job that meant to save a checkpoint first.
    """

    def __int__(self) -> int:
        raise TypeError  # Or signal.signal would take it for SIG_DFL too.

    def __call__(self, number: int, frame: object) -> None:
        """Hold the main thread until the process dies, since training must not go on."""
        deadline = time.monotonic() + MAX_DELAY + 0.5
        _watcher.wake(_SIGNAL)
        while _watcher.is_running and time.monotonic() < deadline:
            # Other signals' handlers run meanwhile, and a DataLoader's raises as its workers die.
            with contextlib.suppress(BaseException):
                wait_until(lambda: not _watcher.is_running, deadline - time.monotonic())
        _die()


_HANDLER = _LikeDefault(signal.SIG_DFL)


class _Watcher:
    """The thread that waits for the signal. A process has one, since it has one handler."""

    def __init__(self) -> None:
        self._callbacks: list[Callback] = []
        self._thread: threading.Thread | None = None
        self._pipe: tuple[int, int] | None = None
        """The wake-up pipe. It is never closed: only the main thread could tell Python so."""
        self._has_descriptor = False
        self._c_handler: int | None = None
        """The C handler through which Python calls ours."""
        self._lock = threading.Lock()

    @property
    def is_running(self) -> bool:
        return self._thread is not None

    def subscribe(self, callback: Callback) -> None:
        # The first process of a container ignores the signal by default.
        if os.name != "posix" or os.getpid() == 1 or not _is_main_thread():
            return
        with self._lock:
            self._callbacks.append(callback)
        self.check()

    def unsubscribe(self, callback: Callback) -> None:
        with self._lock:
            if callback in self._callbacks:
                self._callbacks.remove(callback)
            if not self._callbacks:
                self._uninstall()

    def check(self) -> None:
        """Follow what the job has done since the last call. Call it now and then."""
        if not (self._callbacks and _is_main_thread()):
            return
        if _get_c_handler(signal.SIGTERM) is None:  # At first, or after a handler of the job's.
            with self._lock:
                self._uninstall()  # That thread may still know of a signal that the job handled.
                self._install()
        elif self._has_descriptor and not self._take_descriptor():  # As by asyncio.
            with self._lock:
                self._uninstall()

    def wake(self, message: bytes) -> None:
        if self._pipe is not None:
            with contextlib.suppress(BlockingIOError):
                os.write(self._pipe[1], message)

    def forget_in_child(self) -> None:
        """Start afresh in a forked child, whose signals must not reach the parent's watcher."""
        if self._pipe is not None:
            self._thread = None
            self._uninstall()
            for descriptor in self._pipe:
                os.close(descriptor)
        self.__init__()  # type: ignore[misc]

    def _install(self) -> None:
        if self._pipe is None:
            self._pipe = os.pipe()
            for descriptor in self._pipe:
                os.set_blocking(descriptor, False)
        if not self._take_descriptor():
            return
        _read_all(self._pipe[0])
        self._thread = threading.Thread(target=self._run, name="shardscope: SIGTERM", daemon=True)
        self._thread.start()
        signal.signal(signal.SIGTERM, _HANDLER)
        self._c_handler = _get_c_handler(signal.SIGTERM)

    def _uninstall(self) -> None:
        # A C library, or faulthandler, may have put its own in front.
        is_ours = _is_installed() and _get_c_handler(signal.SIGTERM) in (self._c_handler, None)
        if is_ours and _is_main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        elif is_ours:
            _set_c_handler(signal.SIGTERM, None)
        if self._has_descriptor and _is_main_thread() and self._take_descriptor():
            signal.set_wakeup_fd(-1)
            self._has_descriptor = False
        thread, self._thread = self._thread, None
        if thread is not None:
            self.wake(_LOOK_AGAIN)
            thread.join(MAX_DELAY)

    def _take_descriptor(self) -> bool:
        """Take the wake-up descriptor if it is free. Python tells that only by replacing it."""
        assert self._pipe is not None
        previous = signal.set_wakeup_fd(self._pipe[1], warn_on_full_buffer=False)
        self._has_descriptor = previous in (-1, self._pipe[1])
        if not self._has_descriptor:
            signal.set_wakeup_fd(previous)
        return self._has_descriptor

    def _run(self) -> None:
        assert self._pipe is not None
        readable = select.poll()
        readable.register(self._pipe[0], select.POLLIN)
        while self._thread is threading.current_thread():
            readable.poll()
            if _SIGNAL in _read_all(self._pipe[0]) and _is_installed():
                self._terminate()

    def _terminate(self) -> None:
        deadline = time.monotonic() + MAX_DELAY
        try:
            for is_done in [callback() for callback in list(self._callbacks)]:
                is_done.wait(max(deadline - time.monotonic(), 0))
        finally:
            _die()


# Unlike the signal module, these work on any thread, and see the handlers of C libraries too.
# None stands for the default action.
def _get_c_handler(number: int) -> int | None:
    handler: int | None = _c_function("PyOS_getsig", ctypes.c_int)(number)
    return handler


def _set_c_handler(number: int, handler: None) -> None:
    _c_function("PyOS_setsig", ctypes.c_int, ctypes.c_void_p)(number, handler)


@functools.cache
def _c_function(name: str, *argument_types: Any) -> Any:
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, *argument_types)((name, ctypes.pythonapi))


def _die() -> None:
    _set_c_handler(signal.SIGTERM, None)
    os.kill(os.getpid(), signal.SIGTERM)


def _is_installed() -> bool:
    return _signal.getsignal(signal.SIGTERM) is _HANDLER


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _read_all(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, 1 << 16)
    except BlockingIOError:
        return b""


class _ForkGuard(threading.local):
    """Holds the signal back during a fork, until the child has the default action again."""

    was_blocked = True

    def before(self) -> None:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        self.was_blocked = signal.SIGTERM in before

    def after(self) -> None:
        if not self.was_blocked:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def in_child(self) -> None:
        try:
            _watcher.forget_in_child()
        finally:
            self.after()


_watcher = _Watcher()
subscribe, unsubscribe, check = _watcher.subscribe, _watcher.unsubscribe, _watcher.check
if os.name == "posix":
    _guard = _ForkGuard()
    os.register_at_fork(
        before=_guard.before, after_in_parent=_guard.after, after_in_child=_guard.in_child
    )
