"""Runs a command so that the terminal, signals and job control act as they do without Relay.

The command stays in this process's group. A signal that was sent to the group has reached it
already, so only one that was sent to this process alone is forwarded. A helper process in the group
tells the two apart: it blocks every signal, and reports whether it has received the same one.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator

from relay._replay.children import FinalEnvironment
from relay._util.platform import block_signals, is_in_foreground

_HELPER_PROGRAM = """
import os, _signal
while request := os.read(0, 1):
    if is_pending := request[0] in _signal.sigpending():
        _signal.sigwait(request)
    os.write(1, bytes([is_pending]))
"""

if sys.platform == "win32":

    def run_process(arguments: list[str], environment: FinalEnvironment) -> int:
        import shutil

        signal.signal(signal.SIGINT, lambda *_: None)  # The console sends it to the command too.
        executable = shutil.which(arguments[0]) or arguments[0]  # It may be a .cmd file.
        return subprocess.call([executable, *arguments[1:]], env=environment)

    def exit_by_signal(signal_number: int) -> None:
        pass

else:
    import resource

    _FORWARDED_SIGNALS = (
        *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGALRM),
        *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH, signal.SIGTSTP, signal.SIGCONT),
    )

    def run_process(arguments: list[str], environment: FinalEnvironment) -> int:
        """Run a command, and return its exit status, or the negated signal that killed it."""
        with block_signals():
            helper = subprocess.Popen(
                [sys.executable, "-IS", "-c", _HELPER_PROGRAM],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                env=FinalEnvironment(os.environ),
            )
        with helper, _receive_signals() as signal_reader:
            process = subprocess.Popen(arguments, env=environment, close_fds=False)
            while True:
                pid, status = os.waitpid(process.pid, os.WNOHANG | os.WUNTRACED)
                if not pid:
                    _forward_signal(os.read(signal_reader, 1)[0], process.pid, helper)
                elif os.WIFSTOPPED(status):
                    _stop_with_command(os.WSTOPSIG(status))
                    # An unread SIGTSTP is the one that stopped the command, and is out of date.
                    while select.select([signal_reader], [], [], 0)[0]:
                        if (number := os.read(signal_reader, 1)[0]) != signal.SIGTSTP:
                            _forward_signal(number, process.pid, helper)
                else:
                    process.returncode = os.waitstatus_to_exitcode(status)
                    return process.returncode

    @contextlib.contextmanager
    def _receive_signals() -> Iterator[int]:
        """Yield a descriptor from which each signal's number can be read."""
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        # The command inherits an ignored signal, as under nohup. The handlers stay installed, so
        # that a second Ctrl-C does not interrupt the last writes to the log.
        for number in (*_FORWARDED_SIGNALS, signal.SIGCHLD):
            if number == signal.SIGCHLD or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: None)
        try:
            yield reader
        finally:
            signal.set_wakeup_fd(-1)
            os.close(reader)
            os.close(writer)

    def _forward_signal(number: int, pid: int, helper: subprocess.Popen[bytes]) -> None:
        assert helper.stdin and helper.stdout
        if number == signal.SIGCHLD:
            return
        with contextlib.suppress(OSError):
            helper.stdin.write(bytes([number]))
            if helper.stdout.read(1) == b"\1" and os.getpgid(pid) == os.getpgrp():
                return
        with contextlib.suppress(OSError):
            os.kill(pid, number)

    def _stop_with_command(number: int) -> None:
        """Stop this process too, so that the shell sees a stopped job."""
        if number != signal.SIGSTOP:
            handler = signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            signal.signal(number, handler)
        # Without job control, the sender of SIGSTOP would continue only the command.
        elif os.isatty(0) and is_in_foreground(sys.stdin):
            signal.raise_signal(number)

    def exit_by_signal(signal_number: int) -> None:
        """Terminate this process by the signal that killed the command, without a core dump."""
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if signal_number != signal.SIGKILL:
            signal.signal(signal_number, signal.SIG_DFL)
        signal.raise_signal(signal_number)
