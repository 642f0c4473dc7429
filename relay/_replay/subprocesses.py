"""Patches the functions that start a process, so that each child gets a `Child`'s environment."""

import contextlib
import functools
import inspect
import os
import shlex
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any
lazy import subprocess

import wrapt

from relay._bus.recording_context import process_limiters
from relay._bus.reporting import log_warning
from relay._bus.shutdown.hooks import install_hooks, is_executable
from relay._instrumentation.child_processes import get_child_initializer
from relay._instrumentation.patching import AnyFunction, patch_attribute
from relay._instrumentation.spawning import call_in_spawned_processes
from relay._providers.prices import user_prices
from relay._replay import agent_shims, base_urls, children
from relay._replay.children import Child, FinalEnvironment
from relay._replay.descendants import STATE_VARIABLE
from relay._replay.direct_calls import must_block_calls
from relay._replay.intercepts import enable_interception
from relay._scopes.interception import registry
from relay._util.handle import Handle
from relay._util.platform import IS_WINDOWS
lazy from relay._gateway.commands import find_agent

_EXEC_WARNING = (
    "os.exec* ends the recording, because it replaces the process that holds the sinks. To record"
    " the new program too, use `relay run -- python SCRIPT`"
)
#: One entry for each active `cover_subprocesses`.
_holders: list[object] = []
_patches = contextlib.ExitStack()


def add_child(environment: Mapping[Any, Any] | None = None, *, has_route: bool = True) -> Child:
    """Prepare a child of the current scope, whose environment would have been `environment`."""
    environment = _decode_environment(environment)
    return children.table.add_child(environment, _get_initializers(), has_route=has_route)


def is_covering() -> bool:
    return bool(_holders)


def _is_child_running(pid: int) -> bool:
    """Whether the child `pid` has not exited. It leaves the exit status for the program."""
    if sys.platform != "win32":
        with contextlib.suppress(ChildProcessError):
            return not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    return False


def _decode_environment(environment: Mapping[Any, Any] | None) -> dict[str, str]:
    items = (os.environ if environment is None else environment).items()
    return {os.fsdecode(name): os.fsdecode(value) for name, value in items}


def _decode_arguments(arguments: Any) -> list[str]:
    return list(map(os.fsdecode, arguments))


def _get_initializers() -> list[Callable[[], object]]:
    """Return the picklable functions that give a Python child the state of this context."""
    replay = registry.get_replay()
    initializers = (
        get_child_initializer(),
        functools.partial(_inherit_settings, *_get_settings()),
        replay.create_activator() if replay else None,
    )
    return list(filter(None, initializers))


def _get_settings() -> tuple[Any, ...]:
    return process_limiters, base_urls.custom_upstreams, user_prices


def _inherit_settings(
    limiters: list[Any], upstream_names: set[str], prices: dict[str, Any]
) -> None:
    user_prices.update(prices | user_prices)
    process_limiters[:] = limiters
    base_urls.custom_upstreams.update(upstream_names)
    cover_subprocesses()
    if limiters:
        enable_interception()


def cover_subprocesses() -> Handle:
    """Apply this process's subscribers, replay and limits to each child, until the last removal."""

    def remove_holder() -> None:
        with children.table.lock:
            _holders.pop()
            if not _holders:
                _patches.close()
                children.table.close_exited()

    with children.table.lock:
        if not _holders:
            for handle in _install_patches():
                _patches.enter_context(handle)
        _holders.append(None)
    return Handle(remove_holder)


def _install_patches() -> Iterator[Handle]:
    install_hooks()  # The hook that shuts down before an exec must run after `wrap_execve`.
    if hasattr(subprocess.Popen, "_execute_child"):  # A test may have replaced the class.
        yield patch_attribute(subprocess.Popen, "_execute_child", _wrap_popen)
    wrappers = {
        "system": _wrap_system,
        "posix_spawn": _wrap_spawn,
        "posix_spawnp": _wrap_spawn,
        "fork": _wrap_fork,
        "forkpty": _wrap_fork,
        "execv": wrap_execv,
        "execve": wrap_execve,
    }
    names = {"system"} if IS_WINDOWS else wrappers.keys() & vars(os).keys()
    for module, name in (*_find_imports(names), *((os, name) for name in names)):
        yield patch_attribute(module, name, wrappers[name])
    _patch_uvloop_on_import()
    yield call_in_spawned_processes(_inherit_settings, _get_settings)


def _find_imports(names: set[str]) -> Iterator[tuple[ModuleType, str]]:
    """Yield each module outside the standard library, and each name that it imported from `os`."""
    for module_name, module in sys.modules.copy().items():
        # Reading an attribute of a subclass may load a lazy module.
        if (
            type(module) is ModuleType
            and module is not os
            and module_name not in sys.stdlib_module_names
        ):
            for name in vars(module).keys() & names:
                value: Any = vars(module)[name]
                is_function = type(value) in (BuiltinFunctionType, FunctionType)
                if is_function and inspect.unwrap(value) is inspect.unwrap(getattr(os, name)):
                    yield module, name


@functools.cache
def _patch_uvloop_on_import() -> None:
    """Patch uvloop, which starts a process without `subprocess`. The patch is never removed."""

    def patch_loop(module: Any) -> None:
        for name in ("subprocess_exec", "subprocess_shell"):
            if hasattr(getattr(module, "Loop", None), name):
                patch_attribute(module.Loop, name, _wrap_loop_method)

    wrapt.register_post_import_hook(patch_loop, "uvloop")


def _wrap_loop_method(start_process: AnyFunction) -> AnyFunction:
    async def start_with_environment(*args: Any, **kwargs: Any) -> Any:
        if not _holders:
            return await start_process(*args, **kwargs)
        child = add_child(kwargs.get("env"))
        result = await start_process(*args, **kwargs | {"env": dict(child.environment)})
        child.is_running = functools.partial(_is_child_running, result[0].get_pid())
        return result

    return start_with_environment


def _wrap_popen(execute_child: AnyFunction) -> AnyFunction:
    def execute_with_environment(process: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(environment := args[6], FinalEnvironment):
            return execute_child(process, *args, **kwargs)
        child, reference = add_child(environment), weakref.ref(process)
        child.is_running = lambda: getattr(reference(), "returncode", 0) is None
        command, working_directory = args[0], args[5]
        if isinstance(command, list | tuple) and command:
            command = child.configure_arguments(_decode_arguments(command), working_directory)
        else:
            child.configure_arguments([], working_directory)
        result = execute_child(process, command, *args[1:6], child.environment, *args[7:], **kwargs)
        if not IS_WINDOWS:  # The program may discard `process`, or never wait for it.
            child.is_running = functools.partial(_is_child_running, process.pid)
        return result

    return execute_with_environment


def _wrap_spawn(spawn: AnyFunction) -> AnyFunction:
    def spawn_with_environment(path: Any, argv: Any, env: Any, /, **kwargs: Any) -> Any:
        if isinstance(env, FinalEnvironment):
            return spawn(path, argv, env, **kwargs)
        child = add_child(env)
        pid = spawn(
            path, child.configure_arguments(_decode_arguments(argv)), child.environment, **kwargs
        )
        child.is_running = functools.partial(_is_child_running, pid)
        return pid

    return spawn_with_environment


def _wrap_system(system: AnyFunction) -> AnyFunction:
    def run_with_environment(command: Any) -> Any:
        if IS_WINDOWS:
            return subprocess.call(command, shell=True)
        # The variables are in a file, because other users can read a command line.
        script_path = (child := add_child()).state_path.with_suffix(".sh")
        child.configure_arguments([])
        exports = base_urls.format_exports(dict(child.environment.items() - os.environ.items()))
        script_path.write_bytes(os.fsencode(exports))
        child.is_running = lambda: True
        try:
            return system(f". {shlex.quote(str(script_path))}; {os.fsdecode(command)}")
        finally:
            child.is_running = lambda: False

    return run_with_environment


def _wrap_fork(fork: AnyFunction) -> AnyFunction:
    """Add a route before a fork, since the child's own gateway would not survive an ``exec``."""

    def fork_with_route() -> Any:
        try:
            child = add_child()
        except OSError as error:
            log_warning("fork", "A program that a forked child executes is not covered", error)
            return fork()
        result = fork()
        if pid := result[0] if isinstance(result, tuple) else result:
            child.is_running = functools.partial(_is_child_running, pid)
        else:
            for name, value in child.environment.items() - os.environ.items():
                if name != "PYTHONPATH":
                    children.inherited_changes[name] = os.environ.get(name), value
        return result

    return fork_with_route


def wrap_execv(execv: AnyFunction) -> AnyFunction:
    # Unlike `os.environ`, this environment has what ``putenv`` set.
    return lambda path, argv, /: os.execve(path, argv, sys.modules[os.name]._create_environ())


def _prepare_exec(environment: dict[str, str]) -> dict[str, str]:
    """Return the environment of a program that replaces this one, and that a successor serves."""
    try:
        (child := add_child(environment)).configure_arguments([])
    except OSError as error:
        if must_block_calls():
            raise
        log_warning("uncovered exec", _EXEC_WARNING, error)
        return environment
    children.table.is_executing = True
    return child.environment


def wrap_execve(execve: AnyFunction) -> AnyFunction:
    def execute_with_environment(path: Any, argv: Any, env: Any) -> Any:
        if isinstance(env, FinalEnvironment) or not is_executable(path):
            return execve(path, argv, env)
        env = _decode_environment(env)
        if children.inherited_changes:
            children.apply_inherited_changes(env)
        elif sys.platform == "linux":
            env = _prepare_exec(env)
        else:
            log_warning("uncovered exec", _EXEC_WARNING)
            if registry.get_replay() or process_limiters:
                env = add_child(env, has_route=False).environment
        arguments = _decode_arguments(argv)
        if STATE_VARIABLE in env and not isinstance(path, int) and find_agent(arguments)[0]:
            argv = agent_shims.build_launcher_command(
                [os.fsdecode(os.path.abspath(path)), *arguments[1:]]
            )
            path = argv[0]
        return execve(path, argv, FinalEnvironment(env))

    return execute_with_environment
