"""A monitor around a Gymnasium environment."""

from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.gym_spaces import from_gymnasium
from policyfuzz_services.domain.spaces import OBSERVATION
from policyfuzz_services.monitor.model import Monitor
from policyfuzz_services.monitor.service import LocalMonitoring

_ONLY_ROW = np.arange(1)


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
        gymnasium.utils.RecordConstructorArgs.__init__(self, file=str(file))
        gymnasium.Wrapper.__init__(self, env)
        monitor = Monitor.load(Path(file).expanduser())
        monitor.refuse_other(from_gymnasium(env.observation_space, env.action_space))
        self._session = LocalMonitoring(monitor).open(1)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, info | self._assess(observation, None)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        # A copy, since some environments write into their action.
        taken = np.array([action])
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, info | self._assess(observation, taken)

    def _assess(self, observation: Any, actions: Array | None) -> dict[str, Any]:
        parts = observation if isinstance(observation, dict) else {OBSERVATION: observation}
        batches = {name: np.asarray(part)[None] for name, part in parts.items()}
        answer = self._session.assess(_ONLY_ROW, batches, actions)
        return {"risk": float(answer.risks[0]), "alarm": bool(answer.alarms[0])}
