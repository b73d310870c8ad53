"""Remembers scans in the user's cache folder, so that the data folder is never written to."""

import json
import os
import zlib
from contextlib import suppress
from hashlib import sha1
from typing import Any

from segcli import __version__
from segcli.disk_cache import DiskCache
from segcli.errors import JobError, UserError
from segcli.files import atomic_write

# Raise this when a file's facts would come out differently.
_FORMAT = 4


class ScanCache:
    def __init__(self, root: str, settings: str) -> None:
        self._disk = DiskCache("scans")
        name = sha1(ascii((_FORMAT, __version__, root, settings)).encode()).hexdigest()
        self._path = self._disk.file(f"{name}.json")
        self._root = root
        try:
            self._entries = dict(json.loads(zlib.decompress(self._path.read_bytes())))
        except (OSError, ValueError, TypeError, zlib.error):
            self._entries = {}

    def key(self, signature: str, *paths: str) -> str:
        parts = [signature]
        for path in paths:
            try:
                status = os.stat(path)  # noqa: PTH116 - a Path for each file would double a cached scan.
            except OSError:
                return ""
            parts.append(f"{path.removeprefix(self._root)}:{status.st_size}:{status.st_mtime_ns}")
        return "|".join(parts)

    def get(self, key: str, *lengths: int) -> Any:
        entry = self._entries.get(key) if key else None
        return entry if entry and tuple(map(len, entry)) == lengths else None

    def save(self, entries: dict[str, Any]) -> None:
        content = zlib.compress(json.dumps(entries, separators=(",", ":")).encode(), 1)
        # Without a cache, the next scan is merely slower.
        with suppress(UserError, JobError):
            self._disk.make_room(len(content))
            with atomic_write(self._path) as temporary:
                temporary.write_bytes(content)
