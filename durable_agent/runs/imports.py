"""Patching a library if the project uses it. Importing each beforehand would cost every worker."""

import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any

Patch = Callable[[ModuleType], None]


def when_imported(names: set[str], patch: Patch) -> None:
    """Call `patch` with each of these modules: now if it is loaded, or else once it is imported."""
    sys.meta_path.insert(0, _Finder(names, patch))
    for name in names & sys.modules.keys():
        with suppress(ImportError):
            patch(import_module(name))  # This waits if another thread is still importing it.


class _Finder:
    def __init__(self, names: set[str], patch: Patch) -> None:
        self.names, self.patch = names, patch

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in self.names:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (one.find_spec(name, path, target) for one in others)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self.patch)
        return spec


class _Loader:
    """Stands in for the real loader, which another import hook may share or wrap."""

    def __init__(self, loader: Any, patch: Patch) -> None:
        self._loader, self._patch = loader, patch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._patch(module)
