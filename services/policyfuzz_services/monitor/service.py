"""The monitor service in the caller's process, and a Gymnasium wrapper around it.

monitor.proto is the service's specification.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, SupportsFloat

import gymnasium
import numpy as np
from typing_extensions import Self

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Arrays, Batch
from policyfuzz_services.domain.errors import LimitError, SetupError
from policyfuzz_services.domain.gym_compat import spaces_from_gymnasium
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.spaces import OBSERVATION, Spaces, check_rows
from policyfuzz_services.monitor.model import Monitor, monitor_rows

# TodyNet's inner tensors take megabytes for each window.
_MOST_EPISODES = 256
_ONLY_ROW = np.arange(1)


class MonitorInfo(Model):
    """What a client is told about the monitor that a service runs."""

    model: str
    env: str
    agent: str
    spaces: Spaces
    threshold: float
    false_alarms: float | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Assessments(Batch):
    """The risk of each episode at its latest step, and whether its alarm is on."""

    risks: Array
    alarms: Array


class MonitorSession(Protocol):
    """Follows several episodes side by side, for one thread."""

    def assess(self, rows: Array, observations: Arrays, actions: Array | None) -> Assessments:
        """Returns the risks of the episodes `rows`, given their last actions and observations.

        Without actions, those episodes begin anew.
        """

    def close(self) -> None:
        """Ends the session."""


class Monitoring(Protocol):
    """The monitor service, which assesses running episodes with one trained monitor."""

    def describe(self) -> MonitorInfo:
        """Returns the monitor's kind, spaces and threshold."""

    def open(self, episodes: int) -> MonitorSession:
        """Starts a session that follows so many episodes."""


class LocalMonitoring:
    """The monitor service in the caller's process."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    @classmethod
    def from_file(cls, file: Path) -> Self:
        """Returns the service for the monitor that a file holds."""
        return cls(Monitor.load(file))

    def describe(self) -> MonitorInfo:
        """Returns the part of the monitor's description that clients get."""
        fields = set(MonitorInfo.model_fields)
        return MonitorInfo(**self._monitor.description.model_dump(include=fields))

    def open(self, episodes: int) -> MonitorSession:
        """Returns a session that follows this many episodes, if they are within the limit."""
        window_bytes = 4 * self._monitor.description.window * self._monitor.features
        most = min(_MOST_EPISODES, limits.BATCH_BYTES // window_bytes)
        if not 0 < episodes <= most:
            raise LimitError(f"A session follows from 1 to {most} episodes, not {episodes}.")
        return _Session(self._monitor, episodes)


class _Session:
    """A session in the caller's process, which keeps each episode's latest window of rows."""

    def __init__(self, monitor: Monitor, episodes: int) -> None:
        self._monitor = monitor
        shape = (episodes, monitor.description.window, monitor.features)
        self._windows = np.zeros(shape, dtype=np.float32)
        self._steps = np.full(episodes, -1)
        self._alarms = np.zeros(episodes, dtype=bool)

    def assess(self, rows: Array, observations: Arrays, actions: Array | None) -> Assessments:
        """Adds a step to each episode's window, and returns the risks. An alarm stays on."""
        check_rows(rows, len(self._steps))
        latest = self._checked_rows(len(rows), observations, actions)[:, None]
        if actions is None:
            self._windows[rows], self._steps[rows], self._alarms[rows] = latest, 0, False
        elif self._steps[rows].min() < 0:
            raise SetupError("An episode begins with a reset, which comes without actions.")
        else:
            self._windows[rows] = np.concatenate([self._windows[rows, 1:], latest], axis=1)
            self._steps[rows] += 1
        risks = self._monitor.network.risks(self._windows[rows], self._steps[rows])
        self._alarms[rows] |= risks > self._monitor.description.threshold
        return Assessments(risks=risks, alarms=self._alarms[rows])

    def close(self) -> None:
        pass

    def _checked_rows(self, count: int, observations: Arrays, actions: Array | None) -> Array:
        """Checks observations and actions, and returns them as one row for each episode."""
        spaces = self._monitor.description.spaces
        spaces.check(observations, count)
        if actions is None:
            actions = np.zeros((count, *spaces.action.shape))
        spaces.action.check(actions, count)
        latest = monitor_rows(self._monitor.states(observations), actions)
        if np.isnan(latest).any():
            # A risk of NaN exceeds no threshold, and would pass for safety.
            raise SetupError("An observation or an action holds NaN, which has no risk.")
        return latest


class SafetyMonitor(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """Adds `risk` and `alarm` to the info of each reset and step, and changes nothing else.

    The risk lies between 0 and 1. The alarm goes on when the risk exceeds the monitor's threshold,
    and stays on until the next reset.

    Args:
        env: The environment as the agent sees it.
        file: What `policyfuzz monitor train` wrote.

    Raises:
        SetupError: The file is no sound monitor, or the environment has other spaces.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], file: Path | str) -> None:
        """Loads the monitor in `file`, and refuses one that was trained on other spaces."""
        gymnasium.utils.RecordConstructorArgs.__init__(self, file=str(file))
        gymnasium.Wrapper.__init__(self, env)
        monitor = Monitor.load(Path(file).expanduser())
        monitor.refuse_other_spaces(spaces_from_gymnasium(env.observation_space, env.action_space))
        self._session = LocalMonitoring(monitor).open(1)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Resets the environment, and adds the monitor's first assessment to the info."""
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, info | self._assess(observation, None)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Steps the environment, and adds `risk` and `alarm` to its info."""
        # A copy, since some environments write into their action.
        taken = np.array([action])
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, info | self._assess(observation, taken)

    def _assess(self, observation: Any, actions: Array | None) -> dict[str, Any]:
        """Returns `risk` and `alarm` for an observation, which after a reset has no actions."""
        parts = observation if isinstance(observation, dict) else {OBSERVATION: observation}
        batches = {name: np.asarray(part)[None] for name, part in parts.items()}
        answer = self._session.assess(_ONLY_ROW, batches, actions)
        return {"risk": float(answer.risks[0]), "alarm": bool(answer.alarms[0])}
