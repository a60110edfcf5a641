"""Removing a file, and making the changes to a folder durable."""

import os
from contextlib import suppress
from pathlib import Path


def remove_file(path: Path) -> None:
    """Try to remove `path`. A file that stays does no harm, and the next save tries again."""
    with suppress(OSError):
        path.unlink()


def sync_folder(folder: Path) -> None:
    """Make the names in `folder` survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
