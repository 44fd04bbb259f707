"""Planned contrasts: the pairs of systems that a comparison tests instead of all pairs."""

import os
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from stancelab.runs.run import Run
from stancelab.utils.errors import InputError, format_list, format_unknown_name
from stancelab.utils.files import PathLike


class Contrasts(NamedTuple):
    """The planned tests of one leaderboard, by display name. If there are none, every pair of systems is tested."""

    pairs: Sequence[tuple[str, str]] = ()
    baseline: str | None = None
    """The system that `pairs` tests every other one against, if there is one."""


class Candidates(NamedTuple):
    """The runs and the majority baselines of one leaderboard, by display name."""

    runs: Mapping[str, Run]
    baselines: Mapping[str, Run]

    @property
    def names(self) -> list[str]:
        return [*self.runs, *self.baselines]

    def find_name(self, system: PathLike) -> str | None:
        """Return the display name of `system`, which is a display name, a run's own name or a run's directory."""
        if isinstance(system, str) and system in self.names:
            return system
        directory = Path(system).expanduser().resolve()
        names = [name for name, run in self.runs.items() if run.name == system or run.directory.resolve() == directory]
        if len(names) > 1:
            raise InputError(f"The system {system!r} is ambiguous. Name one of {format_list(list(map(repr, names)))}.")
        return names[0] if names else None


def resolve_contrasts(
    boards: Sequence[Candidates], baseline: PathLike | None, pairs: Sequence[Sequence[PathLike]]
) -> list[Contrasts]:
    """Return the contrasts of each of `boards`: every system against `baseline`, and those of `pairs` that it has."""
    if any(isinstance(pair, str | os.PathLike) or len(pair) != 2 for pair in pairs):
        raise InputError(f"contrasts must be a list of pairs of systems, such as [('a', 'b')]; got {pairs!r}.")
    for system in chain([] if baseline is None else [baseline], *pairs):
        if not any(board.find_name(system) for board in boards):
            known_names = dict.fromkeys(name for board in boards for name in board.names)
            raise InputError(format_unknown_name("system", os.fspath(system), known_names))
    for first, second in pairs:
        if not any(board.find_name(first) and board.find_name(second) for board in boards):
            raise InputError(f"Cannot contrast {os.fspath(first)!r} with {os.fspath(second)!r}: their rows differ.")
    return [_resolve_board_contrasts(board, baseline, pairs) for board in boards]


def _resolve_board_contrasts(
    board: Candidates, baseline: PathLike | None, pairs: Sequence[Sequence[PathLike]]
) -> Contrasts:
    baseline_name = None if baseline is None else board.find_name(baseline)
    resolved = [(name, baseline_name) for name in board.runs if baseline_name and name != baseline_name]
    for first, second in (map(board.find_name, pair) for pair in pairs):
        if first and first == second:
            raise InputError(f"A contrast needs two different systems; got {first!r} twice.")
        if first and second and not {(first, second), (second, first)} & set(resolved):
            resolved.append((first, second))
    return Contrasts(resolved, baseline_name)
