"""Compiled kernels on disk.

An entry is one file: the shared library, then notes in JSON, their length, and a checksum of all that. The loader
ignores what follows the library. An entry appears by renaming, so nobody sees it half written.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from tir.ir.errors import BuildError

MAX_ENTRIES = 4000
_CHECKSUM_BYTES, _LENGTH_BYTES = 32, 8
_ABANDONED_SECONDS = 24 * 3600


def key_of(*parts: object) -> str:
    """Names an entry by all that went into it, tir's own source included."""
    return hashlib.sha256(ascii((_source_version(), parts)).encode()).hexdigest()[:40]


@cache
def _source_version() -> str:
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for part in ("ir", "analysis", "codegen"):
        for file in sorted((package / part).rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()


class Cache:
    def __init__(self) -> None:
        chosen = os.environ.get("TIR_CACHE_DIR")
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self.root = Path(os.path.abspath(os.path.expanduser(chosen) if chosen else os.path.join(home, "tir")))
        # The root may be anyone's; this is the user's alone.
        self.folder = self.root / f"kernels-{os.getuid()}"
        with self._reporting():
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.folder.mkdir(mode=0o700, exist_ok=True)
            stat = self.folder.lstat()
            if stat.st_uid != os.getuid():
                raise PermissionError(f"{self.folder} belongs to another user")
            if stat.st_mode & 0o077:
                self.folder.chmod(0o700)

    def path(self, key: str) -> Path:
        return self.folder / f"{key}.so"

    def notes(self, key: str) -> dict[str, Any] | None:
        """Those of an entry that is whole, and that only this user can have written."""
        try:
            with self.path(key).open("rb") as file:
                stat, data = os.fstat(file.fileno()), file.read()
        except OSError:
            return None
        content, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
        if stat.st_uid != os.getuid() or stat.st_mode & 0o022 or _checksum(key, content) != checksum:
            return None
        length = int.from_bytes(content[-_LENGTH_BYTES:])
        notes: dict[str, Any] = json.loads(content[-_LENGTH_BYTES - length : -_LENGTH_BYTES])
        return notes

    @contextmanager
    def workshop(self) -> Iterator[Path]:
        """A folder to build in, from which `add` takes a library."""
        name = _workshop_prefix(os.getpid())
        with self._reporting(), tempfile.TemporaryDirectory("", name, self.folder, ignore_cleanup_errors=True) as made:
            yield Path(made)

    def clear_up_after(self, pid: int) -> None:
        """Removes the workshops of a process that was stopped in the middle of a build."""
        for folder in self.folder.glob(f"{_workshop_prefix(pid)}*"):
            shutil.rmtree(folder, ignore_errors=True)

    def add(self, key: str, library: Path, notes: dict[str, Any]) -> None:
        encoded = json.dumps(notes).encode()
        content = library.read_bytes() + encoded + len(encoded).to_bytes(_LENGTH_BYTES)
        library.write_bytes(content + _checksum(key, content))
        library.chmod(0o700)
        library.replace(self.path(key))
        if key.startswith("00"):  # Once in 256 builds.
            self.prune()

    def prune(self) -> None:
        """Removes the entries that were used longest ago, and what killed builds left behind."""
        with suppress(FileNotFoundError):  # Another process is pruning too.
            for entry in sorted(self.folder.glob("*.so"), key=lambda path: -path.stat().st_atime)[MAX_ENTRIES:]:
                entry.unlink()
            for folder in self.folder.glob("tmp*"):
                if time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS:
                    shutil.rmtree(folder)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BuildError(f"cannot use the kernel cache ({error}): set TIR_CACHE_DIR to a folder of yours") from None


def _workshop_prefix(pid: int) -> str:
    machine = hashlib.sha256(os.fsencode(os.uname().nodename)).hexdigest()[:8]  # Several may share a cache.
    return f"tmp-{machine}-{pid}-"


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
