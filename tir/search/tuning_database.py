"""The tuner's database: a header, then one line of JSON for each trial. Lines are only ever added."""

from __future__ import annotations

import fcntl
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tir.ir.errors import ArgumentError

VERSION = 1
_FORMAT = "tir tuning database"
_HEADER = json.dumps({"format": _FORMAT, "version": VERSION}).encode()


class Record(NamedTuple):
    program: str  # A digest of the program, its sizes, the target and the threads.
    cpu: str  # The processor that timed it.
    schedule: str  # A digest of the scheduled program.
    status: str  # "ok", "won", "wrong", "failed", "crashed" or "hung".
    seconds: float | None  # For one call.
    relative: float | None  # That over the time of autoschedule's kernel, taken in turn with it.
    detail: str
    trace: Any
    plan: Any  # The search's own decisions, so that a later run can go on from them.

    @property
    def score(self) -> float:
        """Less is better."""
        return self.relative or math.inf


class Database:
    """Without a path, it keeps nothing."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        if not isinstance(path, str | os.PathLike | None):
            raise ArgumentError(f"database must be a path, not {path!r:.80}")
        self._path = None if path is None else Path(path, "tuning.jsonl" if os.path.isdir(path) else "")
        self._read_to = 0
        if self._path:
            with self._locked() as file:
                self._check_header(file)

    def news(self, program: str, cpu: str) -> list[Record]:
        """What any run has added since the last call. A line that an interrupted run left torn is passed over."""
        if not self._path:
            return []
        with self._locked() as file:
            file.seek(self._read_to)
            wanted = program.encode()
            records = [_record(line) for line in file if wanted in line]
            self._read_to = file.tell()
        return [record for record in records if record and (record.program, record.cpu) == (program, cpu)]

    def add(self, record: Record) -> None:
        if self._path:
            with self._locked() as file:
                file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
                start = b"" if file.read(1) == b"\n" else b"\n"
                file.write(start + json.dumps(record._asdict()).encode() + b"\n")

    def _check_header(self, file: BinaryIO) -> None:
        file.seek(0)
        line = file.readline(1000)
        if _HEADER.startswith(line):  # It is new, or was interrupted as it began.
            file.write(_HEADER[len(line) :] + b"\n")
            return
        header = _decoded(line)
        if header.get("format") != _FORMAT:
            raise ArgumentError(f"{self._path} is not a tuning database of tir; name a new file")
        if header.get("version") != VERSION:
            found = f"{header.get('version')!r:.20}"
            raise ArgumentError(f"{self._path} is a tuning database of version {found}, but this tir reads {VERSION}")

    @contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        assert self._path
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                try:
                    yield file
                    file.flush()
                finally:
                    fcntl.flock(file, fcntl.LOCK_UN)  # Closing would not, if a forked child had it open too.
        except OSError as error:
            raise ArgumentError(f"cannot use the tuning database {self._path}: {error.strerror or error}") from None


def _decoded(line: bytes) -> dict[str, Any]:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _record(line: bytes) -> Record | None:
    fields = _decoded(line)
    if not fields.keys() >= set(Record._fields):
        return None
    record = Record(*[fields[name] for name in Record._fields])
    times = record.seconds, record.relative
    are_times = times == (None, None) or all(isinstance(time, float) and 0 < time < math.inf for time in times)
    return record if are_times and isinstance(record.schedule, str) and isinstance(record.status, str) else None
