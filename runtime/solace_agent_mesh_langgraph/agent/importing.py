"""Imports the object that `file.py:name` or `module:name` refers to, and runs the user's code."""

import asyncio
import importlib
import importlib.util
import inspect
import re
import sys
import sysconfig
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from traceback import TracebackException
from types import ModuleType
from typing import Any, TypeVar

from langchain_core.runnables import Runnable
from langgraph.graph import StateGraph

from ..errors import SetupError

T = TypeVar("T")


def import_object(reference: str, directory: Path, variable: str) -> object:
    """`variable` is the setting with which the user can point elsewhere."""
    return import_with_module(reference, directory, variable)[0]


def import_with_module(reference: str, directory: Path, variable: str) -> tuple[object, ModuleType]:
    location, _, name = (part.strip() for part in reference.rpartition(":"))
    is_file = location.endswith(".py")
    if not name.isidentifier() or not (is_file or re.fullmatch(r"\w+(\.\w+)*", location)):
        raise SetupError(f"{variable}={reference!r}: give a file and a name, as in agent.py:graph")
    if is_file and not (directory / location).is_file():
        found = _listed(path.name for path in directory.glob("*.py"))
        raise SetupError(
            f"There is no {location} in {directory} (Python files there: {found}). "
            f"Copy it there, or set {variable}=file.py:name."
        )
    add_to_path(directory)
    with reporting(f"Importing {location}"):
        module = _import_file(directory, location) if is_file else importlib.import_module(location)
        if hasattr(module, name):
            return getattr(module, name), module
    raise SetupError(
        f"{location} has no {name!r} (found: {_listed(_candidates(module))}). "
        f"Define {name} at the top level, or set {variable}={location}:NAME."
    )


def add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _import_file(directory: Path, location: str) -> ModuleType:
    """Prefers the name that the file's siblings know it by, so that it runs only once."""
    file = directory / location
    root = file.parent
    while root not in (directory, root.parent) and _is_package(root):
        root = root.parent
    add_to_path(root)
    *folders, stem = file.relative_to(root).with_suffix("").parts
    if "." in stem:
        return _import_unnameable(file, ".".join([_package_for(root), *folders]))
    name = ".".join([*folders, stem]).removesuffix(".__init__")
    needs_package = "." not in name and re.search(rb"(?m)^\s*from\s+\.", file.read_bytes())
    if not needs_package and _leads_to(name, file):
        return importlib.import_module(name)
    module = importlib.import_module(f"{_package_for(root)}.{name}")
    sys.modules.setdefault(name, module)
    return module


def _is_package(folder: Path) -> bool:
    return "." not in folder.name and (folder / "__init__.py").is_file()


def _leads_to(name: str, file: Path) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except (ModuleNotFoundError, ValueError):  # the name is taken, by a module that is no package
        return False
    return bool(spec and spec.origin and Path(spec.origin).resolve() == file.resolve())


def _import_unnameable(file: Path, package: str) -> ModuleType:
    """Loads a file that has a dot in its name. `import` would take the dot for a folder."""
    importlib.import_module(package)
    name = f"{package}.{file.stem.replace('.', '_dot_')}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _package_for(root: Path) -> str:
    """Makes up a package for a folder. Its name is stable, since checkpoints name modules."""
    package = f"_agent_{zlib.crc32(bytes(root)):08x}"
    if package not in sys.modules:
        spec = ModuleSpec(package, None, is_package=True)
        spec.submodule_search_locations = [str(root)]
        sys.modules[package] = importlib.util.module_from_spec(spec)
    return package


def _candidates(module: ModuleType) -> list[str]:
    public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    graphs = [name for name, value in public.items() if isinstance(value, Runnable | StateGraph)]
    return graphs or [
        name
        for name, value in public.items()
        if getattr(value, "__module__", "") == module.__name__
    ]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(names)[:20]) or "none"


# Running the user's code, and reporting its errors


async def off_loop(function: Callable[[], T]) -> T:
    """Calls `function` as a plain script would: on this thread, with no event loop running.

    Libraries call `signal.signal` or `asyncio.run` when imported, and need both.
    """
    loop = asyncio.get_running_loop()
    result: asyncio.Future[T] = loop.create_future()

    def call() -> None:
        asyncio._set_running_loop(None)
        try:
            with asyncio.Runner():  # an idle loop, for code that asks for the current one
                result.set_result(function())
        except Exception as error:
            result.set_exception(error)
        finally:
            asyncio._set_running_loop(loop)

    # Call it from a callback: another loop's tasks cannot run inside a task of this loop.
    calling = loop.call_soon(call)
    try:
        return await result
    finally:
        calling.cancel()


@contextmanager
def reporting(action: str) -> Iterator[None]:
    """Turns an error into a `SetupError` that holds the user's part of the traceback."""
    try:
        yield
    except SetupError:
        raise
    except (Exception, SystemExit) as error:
        text = f"{action} failed:\n{''.join(user_traceback(error).format()).rstrip()}"
        if isinstance(error, ModuleNotFoundError):
            text += "\nInstall its package (requirements.txt), or copy the file beside the agent."
        raise SetupError(text) from None


def user_traceback(error: BaseException) -> TracebackException:
    """The error and its causes, without the frames of Python, of packages and of this runtime."""
    report = TracebackException.from_exception(error, lookup_lines=False)
    _keep_user_frames(report)
    return report


def _keep_user_frames(report: TracebackException) -> None:
    installed = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    others = [*map(Path, installed), Path(__file__).parents[1]]
    report.stack[:] = [
        frame
        for frame in report.stack
        if not frame.filename.startswith("<frozen ")
        and not any(map(Path(frame.filename).is_relative_to, others))
    ]
    for linked in (report.__cause__, report.__context__, *(report.exceptions or ())):
        if linked:
            _keep_user_frames(linked)


async def awaited(result: Any) -> Any:
    """The result of a user's function, which may be sync or async."""
    return await result if inspect.isawaitable(result) else result
