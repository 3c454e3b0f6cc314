"""Runs cases again, and records signals that no requirement of their campaign reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.failures import MET_CRASH_RULE
from policyfuzz_services.domain.formulas.syntax import Formula, format_signal_path
from policyfuzz_services.domain.records import Cases, Needs
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.rollout.evaluator import Evaluator, split_for_memory

# Each leaves room within the limits on one formula and on all of them.
_SIGNALS_IN_FORMULA, _SIGNALS_IN_RUN = 8, 192


@dataclass(frozen=True)
class SignalTrace:
    """The recorded signals of one episode."""

    values: Array
    """A row for each step, and a column for each signal. An episode with an error has no rows."""
    has_ended_early: bool
    """Whether the episode met its crash rule, as by a fall."""


class SignalProbe:
    """Records some signals in episodes that are otherwise those of a manifest.

    The signals are read by requirements that take the place of the user's, so the outcomes of these
    episodes mean nothing.
    """

    def __init__(
        self, manifest: Manifest, signals: Sequence[str], context: JobContext, folder: Path | None
    ) -> None:
        """Sets the environment up, and refuses an unknown signal. The cache lies in `folder`."""
        self._runs: list[tuple[Evaluator, list[int]]] = []
        for some in _groups(signals, _SIGNALS_IN_RUN):
            names = list(map(_recorded_name, some))
            env, groups = manifest.spec.env, _groups(some, _SIGNALS_IN_FORMULA)
            formulas = {name: None for name, text in (env.requirements or {}).items() if not text}
            reading = {
                f"recorded signals {place + 1}": f"always(max({', '.join(group)}, 0) >= 0)"
                for place, group in enumerate(groups)
            }
            probed = manifest.with_spec(env=env.replace(requirements=formulas | reading))
            info = context.backends.simulation.describe(probed.spec.agent_env)
            evaluator = context.evaluator(
                probed.replace(environment=info), folder, keep_errors=True
            )
            self._runs.append((evaluator, list(map(info.recorded_signals.index, names))))
        self.evaluator = self._runs[0][0]

    @property
    def episodes(self) -> int:
        """The number of episodes that have been run."""
        return sum(evaluator.episodes for evaluator, _ in self._runs)

    def run(self, cases: Cases) -> list[SignalTrace]:
        """Returns the trace of each case."""
        traces, needs = list[SignalTrace](), Needs(trajectories="all", signals=True)
        for batch in split_for_memory(cases, self.evaluator.info):
            parts = []
            for evaluator, columns in self._runs:
                results = evaluator.run(batch, needs=needs)
                kept = results.trajectories
                assert kept is not None and kept.signals is not None
                parts.append([kept.signals[span][1:, columns] for span in kept.spans()])
            ended = (results.extras[MET_CRASH_RULE] == 1).tolist()
            traces += map(SignalTrace, map(np.hstack, zip(*parts, strict=True)), ended)
        return traces


def _recorded_name(signal: str) -> str:
    """Returns the name under which a signal is recorded, and refuses any other formula."""
    if not (path := Formula(f"The signal {signal!r:.60}", signal).root.path):
        raise SetupError(f"{signal!r:.60} should be one signal, such as joint.NAME.torque.")
    return format_signal_path(path)


def _groups(signals: Sequence[str], size: int) -> list[Sequence[str]]:
    """Returns the signals in groups of at most `size`."""
    return [signals[first : first + size] for first in range(0, len(signals), size)]
