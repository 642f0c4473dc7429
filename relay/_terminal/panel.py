"""Lines that are drawn below a terminal's cursor, and erased before other output is printed.

No terminal mode is ever set, so the terminal stays usable if the process is stopped or killed.
"""

import contextlib
import functools
import os
import stat
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from typing import IO, Any

from relay._util.platform import is_in_foreground
from relay._util.threads import create_reentrant_lock

_SAVE_CURSOR, _RESTORE_CURSOR = "\x1b7", "\x1b8"
_CURSOR_DOWN, _NEXT_LINE = "\x1bD", "\x1b[E"
_ERASE_TO_RIGHT, _ERASE_BELOW = "\x1b[K", "\x1b[J"
_LOCK_TIMEOUT_SECONDS = 0.05
_PIPE_DELAY_SECONDS = 0.05


class Panel:
    """Lines below the cursor that are redrawn in place.

    While the panel is visible, the standard streams' ``write`` methods and `subprocess.Popen` are
    patched to erase it first. The streams stay the same objects, so logging handlers are covered.
    """

    def __init__(self, file: IO[str], write_text: Callable[[str], None]) -> None:
        self._file = file
        self._write_text = write_text
        self._is_drawn = False
        self._owner_pid = os.getpid()
        self._lock = create_reentrant_lock()
        #: For each target and attribute name: the wrapper, and the entry that it replaced in the
        #: target's ``__dict__``, or None if the attribute was inherited.
        self._patches: dict[tuple[object, str], tuple[object, object]] = {}
        self._subprocesses: weakref.WeakSet[subprocess.Popen[Any]] = weakref.WeakSet()
        self._hidden_until = 0.0

    def draw_lines(self, lines: list[str]) -> None:
        if not is_in_foreground(self._file):
            self._is_drawn = False
            return
        self._patch_writers()
        # Leave an empty line for output that cannot be intercepted, such as the echo of Enter.
        lines = ["", *lines]
        # Scroll before saving the cursor, since scrolling would invalidate the saved position.
        scroll = f"{_CURSOR_DOWN * len(lines)}\x1b[{len(lines)}A"
        text = "".join(f"{_NEXT_LINE}{line}{_ERASE_TO_RIGHT}" for line in lines)
        with self._try_lock():
            has_subprocess = any(child.returncode is None for child in list(self._subprocesses))
            if not has_subprocess and time.monotonic() >= self._hidden_until:
                self._is_drawn = False
                self._write_text(f"{scroll}{_SAVE_CURSOR}{text}{_ERASE_BELOW}{_RESTORE_CURSOR}")
                self._is_drawn = True

    def erase_and_unpatch(self) -> None:
        with self._try_lock():
            self._erase_lines()
        while self._patches:
            (target, name), (wrapper, original) = self._patches.popitem()
            if vars(target).get(name) is wrapper:
                setattr(target, name, original) if original else delattr(target, name)

    def _erase_lines(self) -> None:
        # A forked child cannot know whether its parent has drawn the panel since the fork.
        if self._is_drawn or os.getpid() != self._owner_pid:
            self._is_drawn = False
            with contextlib.suppress(OSError, ValueError):
                os.write(self._file.fileno(), _ERASE_BELOW.encode())

    def _patch_writers(self) -> None:
        for stream in (self._file, sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, TypeError, ValueError):
                # Output to a pipe may reach the terminal too, after a delay, as with ``| tee``.
                is_pipe = stat.S_ISFIFO(os.fstat(stream.fileno()).st_mode)
                if is_pipe or stream.isatty():
                    hook = functools.partial(self._erase_and_write, _PIPE_DELAY_SECONDS * is_pipe)
                    for target in (stream, getattr(stream, "buffer", stream)):
                        self._patch_method(target, "write", hook)
        self._patch_method(subprocess.Popen, "__init__", self._start_subprocess)

    def _patch_method(self, target: object, name: str, hook: Callable[..., object]) -> None:
        if (target, name) not in self._patches:
            method = getattr(target, name)
            wrapper = functools.wraps(method)(lambda *args, **kwargs: hook(method, *args, **kwargs))
            self._patches[target, name] = wrapper, vars(target).get(name)
            setattr(target, name, wrapper)

    def _erase_and_write(
        self, hide_seconds: float, write: Callable[[str | bytes], int], data: str | bytes
    ) -> int:
        with self._try_lock():
            self._erase_lines()
            if hide_seconds:
                self._hidden_until = time.monotonic() + hide_seconds
            return write(data)

    def _start_subprocess(
        self,
        initialize: Callable[..., None],
        process: subprocess.Popen[Any],
        /,
        *args: object,
        **kwargs: object,
    ) -> None:
        """Hide the panel for as long as a subprocess shares the program's standard output."""
        if kwargs.get("stdout") is not None:
            initialize(process, *args, **kwargs)
            return
        with self._try_lock():
            self._erase_lines()
            initialize(process, *args, **kwargs)
            self._subprocesses.add(process)

    @contextlib.contextmanager
    def _try_lock(self) -> Iterator[None]:
        """Acquire the panel's lock, or continue without it after `_LOCK_TIMEOUT_SECONDS`.

        The program must never block on the panel. At worst, stale characters remain on the screen.
        """
        is_owner = os.getpid() == self._owner_pid
        is_acquired = is_owner and self._lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS)
        try:
            yield
        finally:
            if is_acquired:
                self._lock.release()
