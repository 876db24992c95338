"""Runs a scheduler's commands: as argument lists, with a time limit."""

import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from hpcpower.domain.errors import UnavailableError

JOBS_PER_COMMAND = 100


class RefusedError(UnavailableError):
    """The command ran, and failed."""


class Runner(Protocol):
    def __call__(self, argv: Sequence[str], /) -> str: ...


class CommandRunner:
    def __init__(self, env: Mapping[str, str], timeout_s: float) -> None:
        self._env = env
        self._timeout_s = timeout_s

    def __call__(self, argv: Sequence[str], /) -> str:
        """Bytes that are not UTF-8 survive the way out and back in, so a rewritten comment keeps them."""
        try:
            done = subprocess.run(
                argv, env=self._env, stdin=subprocess.DEVNULL, capture_output=True, timeout=self._timeout_s
            )
        except subprocess.TimeoutExpired as error:
            raise UnavailableError(f"{argv[0]} did not answer within {self._timeout_s:g} s") from error
        except OSError as error:
            raise UnavailableError(f"cannot run {argv[0]}: {error.strerror}") from error
        if done.returncode:
            said = " ".join((done.stderr or done.stdout).decode(errors="replace").split())[:300]
            raise RefusedError(f"{argv[0]} failed: {said}")
        return done.stdout.decode(errors="surrogateescape")


def in_batches(
    run: Runner,
    groups: Mapping[tuple[str, ...], Sequence[str]],
    argv: Callable[[tuple[str, ...], Sequence[str]], Sequence[str]],
) -> list[str]:
    """Jobs that get the same settings share a command. Returns the refusals."""
    refusals = []
    for settings, addresses in groups.items():
        for at in range(0, len(addresses), JOBS_PER_COMMAND):
            try:
                run(argv(settings, addresses[at : at + JOBS_PER_COMMAND]))
            except RefusedError as error:
                refusals.append(str(error))
    return refusals
