"""One rank's shards into one safetensors file, straight from the tensors' memory."""

import json
import os
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardwise.checkpoint._boxes import Box
from shardwise.checkpoint._manifest import BLOCK_SIZE, StoredFile, StoredShard, checksum
from shardwise.checkpoint._memory import memory_of, to_flat

# The dtypes that every supported release of safetensors knows. Others are stored as their bytes.
_CODES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
}


class Piece(NamedTuple):
    """The values in one box of the tensor `name`."""

    name: str
    box: Box
    data: torch.Tensor

    @property
    def key(self) -> str:
        ranges = (f"{a}:{b}" for a, b in zip(self.box.offset, self.box.end, strict=True))
        return f"{self.name}[{','.join(ranges)}]"


def write_file(
    path: Path, pieces: Iterable[Piece]
) -> tuple[StoredFile, list[tuple[str, StoredShard]]]:
    """Write and fsync a new file. Returns its record and its shards, each with its tensor's name.

    The stock writer wants all tensors contiguous on the host at once and gives no checksums. This
    one copies at most one piece at a time, and hashes each block while it is in the cache.
    """
    # The widest dtypes go first, which aligns every shard without the gaps safetensors forbids.
    ordered = sorted(pieces, key=lambda piece: -piece.data.itemsize)
    header = _header(ordered)
    shards = []
    with path.open("xb") as file:
        position = file.write(header)
        for piece in ordered:
            checksums = []
            data = memory_of(to_flat(piece.data))
            for start in range(0, len(data), BLOCK_SIZE):
                checksums.append(checksum(data[start : start + BLOCK_SIZE]))
                file.write(data[start : start + BLOCK_SIZE])
            shard = StoredShard(path.name, piece.key, position, *piece.box, tuple(checksums))
            shards.append((piece.name, shard))
            position += len(data)
        file.flush()
        os.fsync(file.fileno())
    return StoredFile(position, len(header), checksum(header)), shards


def _header(pieces: list[Piece]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    position = 0
    for piece in pieces:
        data = piece.data
        entries[piece.key] = {
            "dtype": _CODES.get(data.dtype, "U8"),
            "shape": [*data.shape] if data.dtype in _CODES else [*data.shape, data.itemsize],
            "data_offsets": [position, position + data.nbytes],
        }
        position += data.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    return struct.pack("<Q", len(text)) + text
