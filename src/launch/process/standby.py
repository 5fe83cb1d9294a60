"""Imports a Python program's heavy libraries ahead of a restart, and then becomes that program.

`muster run` starts it as `python -c`, with the program's arguments and a packet socket as stdin.
It runs none of the program's own code before it is told to. The packets are:

    from `muster run`   this file, the most imports to make, and then the variables that differ now
    to it               "ready", "limit N" for a next standby that stops sooner, or "none: why"
"""

from __future__ import annotations

import os
import sys

# The program's folder must not hide this file's imports, and is put back before the program runs.
_has_folder = not (getattr(sys.flags, "safe_path", False) or sys.flags.isolated)
if _has_folder:
    del sys.path[0]
_at_start = set(sys.modules)

import ast  # noqa: E402
import runpy  # noqa: E402
import site  # noqa: E402
import time  # noqa: E402
from collections.abc import Callable, Iterator  # noqa: E402
from importlib.machinery import PathFinder, SourceFileLoader  # noqa: E402
from typing import Any  # noqa: E402

LIBRARIES = {
    *("accelerate", "datasets", "diffusers", "einops", "flax", "jax", "lightning", "matplotlib"),
    *("muster", "numpy", "optax", "pandas", "peft", "PIL", "pytorch_lightning", "safetensors"),
    *("scipy", "sklearn", "timm", "tokenizers", "torch", "torchaudio", "torchdata"),
    *("torchmetrics", "torchvision", "tqdm", "transformers", "yaml"),
}
# What a library would import only in the first step, as for an optimizer.
LATE_IMPORTS = {"torch": ["torch._dynamo"]}
DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri", "/dev/accel", "/dev/vfio")
MOST_FILES = 200
STORE_WAIT = 10.0  # Seconds, after which torch does its own waiting.

Import = tuple[str, tuple[str, ...]]  # A module, and the names that are taken from it.


def top(module: str) -> str:
    return module.partition(".")[0]


def is_inert(node: ast.AST) -> bool:
    """Whether running it could not change what a later import does."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return all(map(is_inert, (*node.decorator_list, node.args)))
    is_store = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
    if isinstance(node, ast.Call | ast.Import | ast.ImportFrom | ast.AugAssign) or (
        is_store and not isinstance(node, ast.Name | ast.Tuple)
    ):
        return False
    return all(map(is_inert, ast.iter_child_nodes(node)))


class Plan:
    """Reads the program's source in the order in which it would run."""

    def __init__(self, folder: str | None, program: str, is_module: bool) -> None:
        self._path = [folder, *sys.path] if folder else sys.path
        self._seen: set[str] = set()
        self._is_early = True  # So far, the program would have done nothing but import.
        self.early: list[Import] = []
        self._late: list[Import] = []
        if is_module:
            self._visit(program)
            self._visit(f"{program}.__main__")
        else:
            self._read(program, "")

    def late(self) -> list[Import]:
        """Further parts of the libraries that the program imports early."""
        loaded = dict.fromkeys(top(module) for module, _ in self.early)
        known = [(each, ()) for name in loaded for each in LATE_IMPORTS.get(name, ())]
        return list(dict.fromkeys(each for each in self._late + known if top(each[0]) in loaded))

    def _is_library(self, module: str) -> bool:
        spec = PathFinder.find_spec(top(module), self._path) if top(module) in LIBRARIES else None
        places = (*site.getsitepackages(), site.getusersitepackages())
        return bool(spec and spec.origin) and (
            top(module) == "muster" or str(spec and spec.origin).startswith(places)
        )

    def _visit(self, module: str, names: tuple[str, ...] = ()) -> None:
        if self._is_library(module):
            (self.early if self._is_early else self._late).append((module, names))
        elif top(module) not in sys.stdlib_module_names:
            path = self._follow(module)
            for name in names if path else ():
                self._follow(f"{module}.{name}", is_optional=True)

    def _follow(self, module: str, is_optional: bool = False) -> list[str]:
        """Reads a module and the packages above it. Returns where its own modules are."""
        path, parts = self._path, module.split(".")
        for depth in range(1, len(parts) + 1):
            name = ".".join(parts[:depth])
            spec = PathFinder.find_spec(parts[depth - 1], path) if path else None
            if spec is None or not (spec.origin or ".py").endswith(".py"):
                self._is_early &= spec is None and (is_optional or parts[-1] == "__main__")
                return []
            path = list(spec.submodule_search_locations or ())
            if spec.origin and name not in self._seen:
                self._seen.add(name)
                self._read(spec.origin, name if path else name.rpartition(".")[0])
        return path

    def _read(self, file: str, package: str) -> None:
        is_installed = "-packages" in file
        if len(self._seen) > MOST_FILES or (is_installed and not self._is_early):
            self._is_early = False
            return
        with open(file, "rb") as source:
            tree = ast.parse(source.read())
        for statement in tree.body:
            is_import = isinstance(statement, ast.Import | ast.ImportFrom)
            stays_early = self._is_early and (is_import or is_inert(statement))
            self._is_early &= is_import  # One inside a function may never run.
            for module, names in imports_in(statement, package):
                self._visit(module, names)
            self._is_early = self._is_early if is_import else stays_early


def imports_in(statement: ast.stmt, package: str) -> Iterator[Import]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            yield from ((each.name, ()) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = package.rsplit(".", node.level - 1)[0] if node.level else None
            module = ".".join(filter(None, (parent, node.module)))
            yield module, tuple(each.name for each in node.names if each.name != "*")
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "transformers":
            yield "transformers", (node.attr,)  # It imports each class when that is first used.


def has_device() -> bool:
    folder = "/proc/self/fd"
    return any(os.path.realpath(f"{folder}/{fd}").startswith(DEVICES) for fd in os.listdir(folder))


def set_oom_score(value: str) -> str:
    with open("/proc/self/oom_score_adj", "r+") as file:
        before = file.read()
        file.seek(0)
        file.write(value)
    return before


def await_listener(host: str, port: int) -> None:
    import socket  # torch has imported it.

    deadline = time.monotonic() + STORE_WAIT
    while time.monotonic() < deadline:
        try:
            socket.create_connection((host, port), timeout=1).close()
            return
        except ConnectionRefusedError:
            time.sleep(0.01)
        except OSError:
            return


def poll_for_torch_store() -> None:
    """torch sleeps for about 0.5 s if it dials rank 0's store too soon, as warm ranks often do."""
    rendezvous: Any = sys.modules.get("torch.distributed.rendezvous")
    if not (create := getattr(rendezvous, "_create_c10d_store", None)):
        return
    reserved = os.getenv("MASTER_PORT")  # Polling any other port might connect it to itself.

    def create_when_served(hostname: str, port: int, rank: int, *args: Any, **kwargs: Any) -> Any:
        if rank != 0 and str(port) == reserved:
            await_listener(hostname, port)
        return create(hostname, port, rank, *args, **kwargs)

    rendezvous._create_c10d_store = create_when_served


class Standby:
    def __init__(self) -> None:
        self._socket = os.dup(0)
        os.dup2(null := os.open(os.devnull, os.O_RDONLY), 0)
        os.close(null)
        self._limit = int(self._receive())
        self._environment = dict(os.environb)
        self._arguments = sys.argv[1:]
        self._command = [*sys.orig_argv[: -len(self._arguments) - 2], *self._arguments]
        self._is_module = self._arguments[0] == "-m"
        self._program = self._arguments[self._is_module]
        real = os.path.dirname(os.path.realpath(self._program))
        self._folder = (os.getcwd() if self._is_module else real) if _has_folder else None
        self._early: list[Import] | None = None  # Once they have been imported.
        self._changed: set[str] = set()
        self._read: set[str] = set()  # The variables that any import has read,
        self._read_late: set[str] = set()  # and one that the program would have made later.

    def _receive(self) -> bytes:
        return os.read(self._socket, 1 << 16) or os._exit(0)

    def _send(self, text: str) -> None:
        os.write(self._socket, text.encode(errors="replace")[:500])

    def _plan(self) -> Plan:
        return Plan(self._folder, self._program, self._is_module)

    def prepare(self) -> None:
        try:
            self._send(self._import(self._plan()))
        except BaseException as error:  # The program will meet it too, and can then report it.
            self._send(f"none: {error!r}")

    def _import(self, plan: Plan) -> str:
        imports = (plan.early + plan.late())[: self._limit]
        if not imports:
            return "none: it does not begin by importing a large library"
        for index, (module, names) in enumerate(imports):
            is_late = index >= len(plan.early)
            try:
                self._load(module, names, self._read_late if is_late else self._read)
            except Exception:
                if not is_late:
                    raise
            if has_device():
                return f"limit {index}"
        self._read |= self._read_late
        if hidden := self._hidden():
            return f"none: its folder has a module {hidden}, which hides an installed one"
        self._early = plan.early
        return "ready"

    @staticmethod
    def _load(module: str, names: tuple[str, ...], read: set[str]) -> None:
        kind = type(os.environ)
        get = kind.__getitem__

        def note(self: os._Environ[str], key: str) -> str:
            if sys._getframe(1).f_code.co_name != "__iter__":  # tqdm searches them all for its own.
                read.add(os.fsdecode(key))
            return get(self, key)

        kind.__getitem__ = note  # type: ignore[method-assign]
        try:
            loaded = __import__(module, fromlist=names or ("__name__",))
            for name in names:
                getattr(loaded, name)
        finally:
            kind.__getitem__ = get  # type: ignore[method-assign]

    def _hidden(self) -> str | None:
        for name in {top(each) for each in set(sys.modules) - _at_start} if self._folder else ():
            spec = name.isidentifier() and PathFinder.find_spec(name, [str(self._folder)])
            own = getattr(sys.modules.get(name), "__file__", None)
            if spec and spec.origin and name not in sys.builtin_module_names and spec.origin != own:
                return name
        return None

    def wait(self) -> None:
        changes = dict(each.split(b"=", 1) for each in self._receive().split(b"\0")[1:])
        for variables in self._environment, os.environb:
            for name, value in changes.items():
                variables.update({name: value}) if value else variables.pop(name, None)
        self._changed = set(map(os.fsdecode, changes))

    def _is_as_if_fresh(self) -> bool:
        if self._early is None or self._read & self._changed:
            return False
        try:  # The program may have been edited.
            return self._plan().early == self._early and not self._hidden()
        except Exception:
            return False

    def _start_afresh(self) -> None:
        for stream in sys.stdout, sys.stderr:
            stream.flush()
        os.execve(sys.executable, self._command, self._environment)

    def _guard(self, change: Callable[..., None]) -> Callable[..., None]:
        """A variable that the program sets may be meant for an import that has been made."""
        folder, pid = os.getcwd(), os.getpid()

        def guarded(key: str | bytes, *value: str | bytes) -> None:
            name = os.fsdecode(key)
            if name in self._read_late and [*map(os.fsdecode, value)] != [os.getenv(name)]:
                frame = sys._getframe(1)
                while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
                    frame = frame.f_back
                if top(frame.f_globals.get("__name__", "")) not in LIBRARIES and pid == os.getpid():
                    self._send(f"limit {len(self._early or ())}")
                    os.chdir(folder)
                    self._start_afresh()
            change(key, *value)

        return guarded

    def run(self) -> None:
        if not self._is_as_if_fresh():
            self._start_afresh()
        os.putenv, os.unsetenv = self._guard(os.putenv), self._guard(os.unsetenv)
        poll_for_torch_store()
        sys.orig_argv = self._command
        sys.path[:0] = [self._folder] if self._folder else []
        if self._is_module:
            sys.argv = ["-m", *self._arguments[2:]]
            runpy._run_module_as_main(self._program)  # type: ignore[attr-defined]
            return
        sys.argv = self._arguments
        file = os.path.join(os.getcwd(), self._program)
        main = vars(sys.modules["__main__"])
        main.update(__file__=file, __cached__=None, __loader__=SourceFileLoader("__main__", file))
        with open(file, "rb") as source:
            code = compile(source.read(), file, "exec", dont_inherit=True)
        exec(code, main)


def without_own_frames(hook: Callable[..., object]) -> Callable[..., object]:
    def report(kind: type, error: BaseException, trace: Any) -> object:
        while trace and trace.tb_frame.f_code.co_filename in ("<string>", "<standby>"):
            trace = trace.tb_next
        return hook(kind, error.with_traceback(trace), trace)

    return report


def main() -> None:
    standby = Standby()
    score = set_oom_score("1000")  # If memory runs out, the kernel kills this process first.
    standby.prepare()
    standby.wait()
    set_oom_score(score)
    try:
        standby.run()
    except BaseException:
        sys.excepthook = without_own_frames(sys.excepthook)
        raise


main()
