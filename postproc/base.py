"""What a postprocessor is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tir.ir.errors import ScheduleError
from tir.schedule.schedule import Schedule


class Postproc(ABC):
    @abstractmethod
    def rewrite(self, sch: Schedule) -> bool:
        """Takes steps on `sch`. Returning False, or letting a ScheduleError out, rejects the schedule."""

    def apply(self, sch: Schedule) -> bool:
        """False if the schedule is rejected, and then it is left as it was."""
        with if_legal(sch):
            if not self.rewrite(sch):
                raise ScheduleError(f"{type(self).__name__} rejects the schedule")
            return True
        return False


@contextmanager
def if_legal(sch: Schedule) -> Iterator[None]:
    """Takes all the steps inside, or none if one is refused."""
    with suppress(ScheduleError), sch.all_or_nothing():
        yield
