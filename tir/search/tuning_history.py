"""What is known of one program's schedules on one processor, from this run and from others."""

from __future__ import annotations

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

from tir.ir.errors import ScheduleError
from tir.ir.stmt import Func
from tir.schedule.schedule import Schedule
from tir.schedule.trace import Trace
from tir.search.autoscheduler import Candidate
from tir.search.pipeline import Cut
from tir.search.plans import Decision, Plan
from tir.search.tuning_bench import Outcome
from tir.search.tuning_database import Database, Record


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def name_of(candidate: Candidate) -> str:
    return digest(candidate.schedule.func.script())


class History:
    def __init__(self, database: Database, original: Func, program: str, cpu: str) -> None:
        self._database, self._original, self._program, self._cpu = database, original, program, cpu
        self.records: dict[str, Record] = {}  # The latest for each schedule.
        self.winner: str | None = None  # Of the latest final.
        self.untested: set[str] = set()  # Those timed since that final.
        self._candidates: dict[str, Candidate | None] = {}
        self.refresh()

    def refresh(self) -> None:
        for record in self._database.news(self._program, self._cpu):
            self._note(record)

    def add(self, candidate: Candidate, cpu: str, outcome: Outcome) -> None:
        name, plan = name_of(candidate), {"decisions": candidate.plan, "seal": self._seal(candidate.plan)}
        times, trace = (outcome.seconds, outcome.relative), candidate.schedule.trace.to_json()
        record = Record(self._program, cpu, name, outcome.status, *times, outcome.detail, trace, plan)
        self._database.add(record)
        self._candidates[name] = candidate
        self._note(record)

    def _note(self, record: Record) -> None:
        self.records[record.schedule] = record
        self.untested.add(record.schedule)
        if record.status == "won":
            self.winner, self.untested = record.schedule, set()

    def fastest(self, count: int) -> list[tuple[Record, Candidate]]:
        found: list[tuple[Record, Candidate]] = []
        for record in sorted(self.records.values(), key=lambda record: record.score):
            if len(found) < count and record.relative and (candidate := self.candidate(record)):
                found.append((record, candidate))
        return found

    def candidate(self, record: Record) -> Candidate | None:
        """A record is only a claim: its trace is proved again."""
        if record.schedule not in self._candidates:
            self._candidates[record.schedule] = None
            try:
                Trace.from_json(record.trace).apply(sch := Schedule(self._original))
            except ScheduleError:
                return None
            if name_of(candidate := Candidate(sch, record.seconds or 0, self._plan(record), {})) == record.schedule:
                self._candidates[record.schedule] = candidate
        return self._candidates[record.schedule]

    def _plan(self, record: Record) -> Plan:
        """Empty, unless this very search wrote it."""
        stored = record.plan if isinstance(record.plan, dict) else {}
        if stored.get("seal") != self._seal(stored.get("decisions")):
            return ()
        decisions = [Decision(*_frozen(fields)) for fields in stored["decisions"]]
        return tuple(each._replace(cuts=tuple(Cut(*cut) for cut in each.cuts)) for each in decisions)

    def _seal(self, decisions: object) -> str:
        return digest(_search_version(), self._program, decisions)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


@cache
def _search_version() -> str:
    return digest([file.read_text("utf-8") for file in sorted(Path(__file__).parent.glob("*.py"))])
