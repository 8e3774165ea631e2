"""The Python interface: what the commands do, for scripts and notebooks.

docs/python.md describes it. Nothing here prints or exits, and every error is an `LlmbError`.

The public names are in `install.py`, which imports every feature. It is loaded on first use, so
that a command can import one module of this package and still start quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llmb_run.api.install import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        public = import_module("llmb_run.api.install")
        if name != "__all__" and name not in public.__all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(public, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__getattr__("__all__")})
