"""Libraries that only some runs need."""

from importlib import import_module
from typing import Any

from shardwise.train._errors import RunError


def require(module: str, extra: str, purpose: str) -> Any:
    """Import `module`, or say in a line what to install for `purpose`."""
    try:
        return import_module(module)
    except ImportError as error:
        library = module.partition(".")[0]
        raise RunError(
            f"{purpose} needs {library}: run `pip install {library}`, "
            f"or `pip install './packages/train[{extra}]'` from the repository's root"
        ) from error
