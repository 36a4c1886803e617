"""The rounds of a crash check, and its verdict."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import pytest

from durable_agent.testing.crashes import endings
from durable_agent.testing.crashes.endings import Ending
from durable_agent.testing.crashes.points import Round
from durable_agent.testing.crashes.rescue import Rescue


@dataclass(frozen=True)
class Report:
    """What `check_crashes` returns.

    Attributes:
        points: The crash points that were tried.
        needed_a_person: Those after which the check had to step in as a person would.
    """

    points: list[str] = field(default_factory=list)
    needed_a_person: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Check:
    # Opens a round that kills the worker at the given point, and undoes the round afterwards.
    stage: Callable[[int | None], AbstractContextManager[Rescue]]
    play: Callable[[], Any]
    effects: Callable[[], Any] | None

    def run(self, only: int | None) -> Report:
        expected, count = self._learn_expected_ending()
        if only is not None and not 1 <= only <= count:
            raise ValueError(f"only={only} is not a crash point. Give 1 to {count}.")
        report = Report()
        for point in [only] if only else range(1, count + 1):
            with self.stage(point) as rescue:
                self._judge(rescue.round, expected)
            if crash := rescue.round.crash:
                report.points.append(crash)
                if rescue.needed_a_person:
                    report.needed_a_person.append(crash)
        return report

    def _learn_expected_ending(self) -> tuple[Ending, int]:
        """Play twice with no crash. Return what the endings share, and the count of points."""
        (first, _), (second, count) = self._play_without_crash(), self._play_without_crash()
        expected = first.steady_with(second)
        if differences := list(second.differences(expected)):
            _fail(
                "The scenario ends differently each time, even with no crash:",
                differences,
                "Stub what reads the clock or chance, clear your fakes in reset=, or return only "
                "the part of the result that stays the same.",
            )
        if not count:
            pytest.fail("The scenario gave the worker nothing to do. Start a run inside it.")
        return expected, count

    def _play_without_crash(self) -> tuple[Ending, int]:
        with self.stage(None) as rescue:
            played = rescue.round
            return endings.read(played, self.play(), self.effects), len(played.points)

    def _judge(self, played: Round, expected: Ending) -> None:
        try:
            ending = endings.read(played, self.play(), self.effects)
        except (Exception, pytest.fail.Exception) as error:
            raised = f"the scenario raised {type(error).__name__}: {error}"
            _fail_at(played, [*endings.doubled(played), raised])
        if findings := [*endings.doubled(played), *ending.differences(expected)]:
            _fail_at(played, findings + ending.details)


def _fail_at(played: Round, findings: list[str]) -> NoReturn:
    where = played.crash or "a point that this round did not reach"
    _fail(
        f"A crash {where} changes the outcome:",
        findings,
        "Give a step that writes atomic=True, make a call that has an effect a PaidTask or a "
        "SendTask, and read the clock, chance and the ORM only in steps. "
        f"To play this round alone, pass only={played.fatal}.",
    )


def _fail(headline: str, findings: Iterable[str], advice: str) -> NoReturn:
    pytest.fail("\n".join([headline, *(f"  - {one}" for one in findings), advice]))
