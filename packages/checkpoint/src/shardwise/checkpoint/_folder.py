"""Replacing a folder's checkpoint in one step, so that a crash leaves the old one or the new."""

import os
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shardwise.checkpoint._disk import remove_file, sync_folder
from shardwise.checkpoint._errors import CheckpointError
from shardwise.checkpoint._manifest import MANIFEST, Manifest, is_cut_short, is_manifest

_OUR_FILES = re.compile(r"save-([0-9a-f]{16})-(rank-\d+\.safetensors|manifest\.tmp)")


@dataclass(frozen=True)
class Draft:
    """The files of one save. Their names are new, so nothing that is published is overwritten."""

    folder: Path
    token: str
    made_folder: bool = False

    @classmethod
    def begin(cls, folder: Path) -> "Draft":
        """Make the folder if need be. One rank calls this, and shares the token."""
        old = folder / MANIFEST
        if old.exists() and not (is_manifest(old) or is_cut_short(old)):
            raise CheckpointError(
                f"{folder / MANIFEST} is not a checkpoint's manifest and would be overwritten; "
                "remove it, or save to another folder"
            )
        created = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        draft = cls(folder, secrets.token_hex(8), made_folder=bool(created))
        try:
            for path in created:
                sync_folder(path.parent)
        except OSError:
            draft.discard(rank=0)
            raise
        return draft

    def data_file(self, rank: int) -> Path:
        return self.folder / f"save-{self.token}-rank-{rank:05d}.safetensors"

    @property
    def _manifest_file(self) -> Path:
        return self.folder / f"save-{self.token}-manifest.tmp"

    def stage(self, manifest: Manifest) -> None:
        """Make everything durable that `publish` will expose."""
        for name in manifest.files:
            if not (self.folder / name).exists():
                raise CheckpointError(
                    f"rank 0 cannot see {self.folder / name}; all ranks must save to the same "
                    "folder, on a file system that they share"
                )
        with self._manifest_file.open("xb") as file:
            file.write(manifest.to_bytes())
            file.flush()
            os.fsync(file.fileno())
        sync_folder(self.folder)

    def discard(self, rank: int) -> None:
        """Remove what `rank` wrote for a save that will not be published."""
        remove_file(self.data_file(rank))
        if rank == 0:
            remove_file(self._manifest_file)
        # Later, nothing would tell it from an empty folder of the user's. The last rank succeeds.
        if self.made_folder:
            with suppress(OSError):
                self.folder.rmdir()

    def publish(self) -> None:
        """Switch to this save, then remove the files of earlier ones, complete or not."""
        self._manifest_file.replace(self.folder / MANIFEST)
        # Until the rename is durable, a power cut could bring back the old manifest.
        sync_folder(self.folder)
        for path in self.folder.iterdir():
            if (match := _OUR_FILES.fullmatch(path.name)) and match[1] != self.token:
                remove_file(path)


def clear_leftovers(folder: Path) -> None:
    """Remove the files of unpublished and replaced saves, and the folder if that empties it."""
    ours = {path: m[1] for path in folder.iterdir() if (m := _OUR_FILES.fullmatch(path.name))}
    if (folder / MANIFEST).exists():
        if len(set(ours.values())) < 2:
            return
        try:
            needed = Manifest.read(folder).files
        except CheckpointError:
            return  # Nothing says which files are needed.
        # The save that was cut short may not have made its rename durable.
        sync_folder(folder)
        ours = {path: token for path, token in ours.items() if path.name not in needed}
    for path in ours:
        remove_file(path)
    if ours:  # Nothing shows that a save made a folder that was empty already.
        with suppress(OSError):
            folder.rmdir()


def remove_checkpoint(folder: Path) -> None:
    """Remove a checkpoint's files. The manifest goes first, so that no crash leaves half of one."""
    (folder / MANIFEST).unlink()
    sync_folder(folder)
    clear_leftovers(folder)
    with suppress(OSError):
        folder.rmdir()
