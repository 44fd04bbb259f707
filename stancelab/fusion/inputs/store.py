"""Keep tensors on the device while they fit, and stream the others from a temporary file."""

import math
import os
import tempfile
import weakref
from collections.abc import Hashable, Iterable
from functools import cached_property
from pathlib import Path
from typing import IO, NamedTuple

import torch
from torch import Tensor

from stancelab.backend.device import copy_to_device, get_device_kind, get_free_memory

MAX_RESIDENT_BYTES = {"cpu": 1 << 26, "gpu": 1 << 32}
"""The limit for one store, which also takes at most a quarter of the free memory."""


class _FileEntry(NamedTuple):
    offset: int
    shape: torch.Size
    dtype: torch.dtype


class TensorStore[Key: Hashable]:
    """A mapping from keys to tensors on the device. The file, in `directory`, is deleted with this object."""

    def __init__(self, directory: Path) -> None:
        self.byte_count = 0
        self._directory = directory
        self._entries: dict[Key, Tensor | _FileEntry] = {}

    @cached_property
    def _resident_byte_limit(self) -> int:
        return min(MAX_RESIDENT_BYTES[get_device_kind()], get_free_memory() // 4)

    @cached_property
    def _file(self) -> IO[bytes]:
        directory = self._directory if os.access(self._directory, os.W_OK) else None  # The cache may be read-only.
        file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def __contains__(self, key: Key) -> bool:
        return key in self._entries

    def __getitem__(self, key: Key) -> Tensor:
        entry = self._entries[key]
        if isinstance(entry, Tensor):
            return entry
        self._file.seek(entry.offset)
        content = bytearray(self._file.read(math.prod(entry.shape) * entry.dtype.itemsize))
        return copy_to_device(torch.frombuffer(content, dtype=entry.dtype).view(entry.shape))

    def update(self, keys: Iterable[Key], tensors: Tensor) -> None:
        """Store each slice of `tensors` along its first dimension, from the host or the device, under its key."""
        self.byte_count += tensors.nbytes
        if self.byte_count <= self._resident_byte_limit:
            self._entries.update(zip(keys, copy_to_device(tensors).unbind(), strict=True))
            return
        for key, tensor in zip(keys, tensors.cpu(), strict=True):
            self._entries[key] = _FileEntry(self._file.seek(0, 2), tensor.shape, tensor.dtype)
            self._file.write(tensor.contiguous().view(torch.uint8).numpy().data)
