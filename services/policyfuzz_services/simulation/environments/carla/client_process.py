"""Calls into a process that holds CARLA's client, which can hang or abort whatever loads it."""

import queue
from typing import Any

from policyfuzz_services.domain.errors import (
    EpisodeError,
    HangError,
    InfrastructureError,
    PolicyfuzzError,
)
from policyfuzz_services.runtime.child import ChildProcess, ChildProgram

_LEAVING_SECONDS = 10.0


class ClientProcess(ChildProcess):
    """For one thread at a time. A call that fails kills it, since its state is then unknown."""

    def __init__(
        self,
        name: str,
        module: str,
        refusal: type[PolicyfuzzError] = InfrastructureError,
        **how: Any,
    ) -> None:
        """`name` starts the sentences about its failures. `how` is as for `ChildProgram`."""
        self._name, self._refusal = name, refusal
        program = ChildProgram(
            module=f"{__package__}.client.{module}",
            search_path=(),
            is_quiet=True,
            leaving_seconds=_LEAVING_SECONDS,
            **how,
        )
        try:
            super().__init__(program)
        except OSError as error:
            raise refusal(
                f"{name} cannot start with {program.python}: {error.strerror}."
            ) from error

    def call(self, method: str, seconds: float, **arguments: Any) -> Any:
        try:
            self.send((method, arguments))
            return self._answer(seconds)
        except BaseException:
            self.kill()
            raise

    def _answer(self, seconds: float) -> Any:
        try:
            kind, value = self.receive(seconds)
        except queue.Empty:
            raise HangError(f"{self._name} gave no answer within {seconds:g} s.") from None
        except EOFError:
            raise EpisodeError(f"{self._name} died ({self.cause_of_death()}).") from None
        if kind == "refusal":
            raise self._refusal(value)
        if kind == "failure":
            raise EpisodeError(f"{self._name} raised {value}.")
        return value
