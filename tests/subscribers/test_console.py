"""The console on a real pseudo-terminal, read back through a terminal emulator."""

import contextlib
import io
import os
import pty
import re
import select
import signal
import termios

import pyte
import pytest

import relay
from tests.support import wait_until


class Terminal:
    def __init__(self, start_program, source, **environment):
        self._master, slave = pty.openpty()
        termios.tcsetwinsize(slave, (24, 100))
        self.screen = pyte.Screen(100, 24)
        self._stream = pyte.ByteStream(self.screen)
        self.raw_output = b""
        environment = {**os.environ, "TERM": "xterm-256color", "NO_COLOR": "", **environment}
        self.process = start_program(source, stdout=slave, stderr=slave, env=environment)
        os.close(slave)

    def read_screen(self):
        with contextlib.suppress(OSError):
            while select.select([self._master], [], [], 0)[0]:
                self.raw_output += (data := os.read(self._master, 65536))
                self._stream.feed(data)
        return "\n".join(line.rstrip() for line in self.screen.display)

    def wait_for_text(self, *texts):
        return wait_until(
            lambda: all(text in self.read_screen() for text in texts) and self.read_screen()
        )

    def send_newline(self):
        print(file=self.process.stdin, flush=True)


PLANNER_PROGRAM = """
    import logging, sys
    logging.basicConfig(format="%(message)s")
    stdout = sys.stdout
    relay.Console().register()
    with relay.agent("planner", "a trip"):
        try:
            with relay.tool("flights", {"to": "Oslo"}):
                raise OSError("it is down")
        except OSError:
            pass
        with relay.tool("trains"):
            sys.stdin.readline()
            print("printed", sys.stdout is stdout)
            logging.warning("logged")
            sys.stdin.readline()
"""


def test_the_live_tree_is_drawn_below_the_programs_output(start_program):
    terminal = Terminal(start_program, PLANNER_PROGRAM)
    terminal.wait_for_text(
        "1 run in progress", "agent planner", "✗ tool flights", "OSError: it is down", "tool trains"
    )
    failed_row = next(row for row, line in enumerate(terminal.screen.display) if "flights" in line)
    assert terminal.screen.buffer[failed_row][3].fg == "red"
    terminal.send_newline()
    assert terminal.wait_for_text("logged", "in progress").startswith("printed True\nlogged\n")
    terminal.send_newline()
    text = terminal.wait_for_text("✓ agent planner", "✓ tool trains")
    assert text.count("planner") == 1 and "in progress" not in text
    assert terminal.process.wait(30) == 0


def test_sigint_restores_the_terminal_and_no_color_is_honoured(start_program):
    terminal = Terminal(start_program, PLANNER_PROGRAM, NO_COLOR="1")
    terminal.wait_for_text("in progress", "tool trains")
    terminal.process.send_signal(signal.SIGINT)
    terminal.process.wait(30)
    assert "in progress" not in terminal.wait_for_text("⊘ agent planner")
    assert terminal.screen.margins in (None, (0, 23))
    assert not re.search(rb"\x1b\[(?:\d+;)*[349][0-8][;m]", terminal.raw_output)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_the_terminal_scrolls_normally_after_sigkill_or_sigstop(start_program, signal_number):
    terminal = Terminal(start_program, PLANNER_PROGRAM)
    terminal.wait_for_text("in progress", "tool trains")
    terminal.process.send_signal(signal_number)
    os.waitid(os.P_PID, terminal.process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
    terminal.read_screen()
    pyte.Stream(terminal.screen).feed("".join(f"\r\nthe shell's line {n}" for n in range(60)))
    assert terminal.read_screen().split("\n") == [f"the shell's line {n}" for n in range(36, 60)]


def test_the_panel_leaves_no_text_in_the_scrollback(start_program):
    terminal = Terminal(
        start_program,
        """
        import sys
        with relay.Console(), relay.agent("planner"):
            sys.stdin.readline()
            for n in range(30):
                print(n, end=" ", flush=True)
                relay.mark("m")
                relay.flush()
                print("done")
        print("write" in vars(sys.stdout))
        """,
    )
    terminal.wait_for_text("in progress")
    terminal.send_newline()
    history = pyte.HistoryScreen(100, 24, history=200)
    terminal.wait_for_text("False")
    pyte.ByteStream(history).feed(terminal.raw_output)
    rows = ["".join(row[x].data for x in range(100)).rstrip() for row in history.history.top]
    assert rows[:30] == [f"{n} done" for n in range(30)]


@pytest.mark.parametrize(
    "print_statement",
    [
        "subprocess.run([sys.executable, '-c', 'print(*range(8), sep=chr(10))'])",
        "sys.stdout.buffer.write(b'0\\n1\\n2\\n3\\n4\\n5\\n6\\n7\\n'); sys.stdout.flush()",
    ],
    ids=["subprocess", "bytes"],
)
def test_subprocess_and_binary_output_are_not_mixed_with_the_panel(start_program, print_statement):
    source = PLANNER_PROGRAM.replace(
        'print("printed", sys.stdout is stdout)', f"import subprocess; {print_statement}"
    )
    terminal = Terminal(start_program, source)
    terminal.wait_for_text("in progress", "tool trains")
    terminal.send_newline()
    assert terminal.wait_for_text("logged", "in progress").startswith(
        "0\n1\n2\n3\n4\n5\n6\n7\nlogged\n"
    )


def test_the_panel_truncates_a_hundred_concurrent_runs(start_program):
    terminal = Terminal(
        start_program,
        """
        import sys
        relay.Console().register()
        for n in range(100):
            relay.tool("search", parent=relay.agent(f"agent-{n}").start()).start()
        sys.stdin.readline()
        """,
    )
    text = terminal.wait_for_text("100 runs in progress", "and 90 more")
    assert text.count("› tool search") == 10


def test_a_legacy_encoding_uses_ascii_status_symbols():
    file = io.TextIOWrapper(io.BytesIO(), "cp1252")
    with relay.Console(file), contextlib.suppress(OSError), relay.tool("flights"):
        raise OSError("it is down")
    assert b"x tool flights" in file.buffer.getvalue() and b"?" not in file.buffer.getvalue()


@pytest.mark.parametrize(
    "expected", ["▶ agent planner", "✗ tool flights", "ConnectionError", "✓ agent planner"]
)
def test_without_a_terminal_plain_lines_are_written_to_stderr(quickstart, expected):
    _, process = quickstart
    assert expected in process.stderr and expected not in process.stdout
    assert "\x1b" not in process.stderr
