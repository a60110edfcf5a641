"""A run's checkpoints, one folder a step."""

import logging
import re
from collections.abc import Mapping, MutableMapping
from concurrent.futures import Future
from os import PathLike
from pathlib import Path
from typing import Any

from shardwise.checkpoint._background import wait_for_background
from shardwise.checkpoint._errors import CheckpointError, listing
from shardwise.checkpoint._folder import clear_leftovers, remove_checkpoint
from shardwise.checkpoint._load import load
from shardwise.checkpoint._manifest import MANIFEST, is_manifest
from shardwise.checkpoint._ranks import Ranks
from shardwise.checkpoint._save import Save

_log = logging.getLogger("shardwise.checkpoint")
_STEP = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})")


def _comparable(step: object) -> object:
    """The step as JSON, in which nothing equals an int but an int. `path` refuses the rest."""
    return step if step is None or type(step) is int else f"{step} ({type(step).__name__})"


class Manager:
    """Numbered checkpoints in the folders `root/step-00000100` and so on.

    Every rank calls `save`, `save_async`, `load` and `wait`. The rest only looks at the disk.

    Args:
        root: A folder that all ranks share. The first save makes it.
        keep: How many steps stay after a save, counting back from the one saved; by default all.
            An old step goes only when the new one is on disk. Later steps, links and files of
            other origin are never removed.

    Attributes:
        root: That folder, as an absolute path.
    """

    def __init__(self, root: str | PathLike[str], keep: int | None = None) -> None:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise ValueError(f"keep={keep!r} must be at least 1, or None to keep every step")
        self.root = Path(root).absolute()
        self._keep = keep
        self._pending: Future[None] | None = None

    def path(self, step: int) -> Path:
        """The folder of a step, which `read`, `verify` and `load` take."""
        if type(step) is not int or step < 0:
            raise ValueError(f"step={step!r} must be an int, and at least 0")
        return self.root / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """The steps whose saves were completed, in rising order."""
        try:
            return [step for step in self._begun() if (self.path(step) / MANIFEST).exists()]
        except OSError as error:
            raise CheckpointError(f"cannot list the steps in {self.root}: {error}") from error

    def latest(self) -> int | None:
        """The highest complete step, or None if there is none."""
        return max(self.steps(), default=None)

    def save(self, step: int, state: Mapping[str, Any]) -> None:
        """Clear what crashes left behind, `save` this step, then remove those beyond `keep`."""
        self._prepare(step, state).run()

    def save_async(self, step: int, state: Mapping[str, Any]) -> Future[None]:
        """As `save`, through `save_async`. The next save, load or `wait` raises its error too."""
        self._pending = self._prepare(step, state).start()
        return self._pending

    def wait(self) -> None:
        """Wait for this manager's background save, and raise `CheckpointError` if it failed."""
        wait_for_background()
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def load(
        self, state: MutableMapping[str, Any], step: int | None = None, **options: Any
    ) -> int | None:
        """Fill `state` from a step, by default the latest. `options` are those of `load`.

        A damaged step raises: going back to an earlier one is left to the caller.

        Returns:
            The step, or None if there is no checkpoint yet and `state` is unchanged.
        """
        self.wait()

        def choose(asked: list[int | None]) -> list[int | None]:
            if len(set(asked)) > 1:
                raise CheckpointError(f"the ranks ask for the steps {asked}; make them agree")
            # One rank looks, since a network file system may show each another listing.
            return [self.latest() if step is None else asked[0]] * len(asked)

        chosen: int | None = Ranks().step(lambda: _comparable(step), choose)
        if chosen is not None:
            path = self.path(chosen if step is None else step)
            if missing := load(path, state, **options).missing:
                _log.warning("%s lacks %s, which kept their values", path, listing(missing))
        return chosen

    def _prepare(self, step: int, state: Mapping[str, Any]) -> Save:
        def agree(steps: list[int]) -> None:
            if len(set(steps)) > 1:
                raise CheckpointError(f"the ranks save the steps {steps}; make them agree")
            # Before the save, which may need the room.
            for begun in self._begun():
                if not self.path(begun).is_symlink():
                    clear_leftovers(self.path(begun))

        self.wait()
        Ranks().step(lambda: _comparable(step), agree)
        return Save(self.path(step), state, afterwards=lambda: self._prune(step))

    def _begun(self) -> list[int]:
        folders = self.root.iterdir() if self.root.exists() else ()
        matches = (_STEP.fullmatch(path.name) for path in folders if path.is_dir())
        return sorted(int(match[1]) for match in matches if match)

    def _prune(self, saved: int) -> None:
        if self._keep is None:
            return
        earlier = (step for step in self.steps() if step <= saved)
        ours = [step for step in earlier if is_manifest(self.path(step) / MANIFEST)]
        for step in ours[: -self._keep]:
            try:
                if not self.path(step).is_symlink():
                    remove_checkpoint(self.path(step))
            except OSError as error:
                # The save has succeeded, and the next one tries again.
                _log.warning("cannot remove %s: %s", self.path(step), error)
