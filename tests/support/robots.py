"""The preflight's trial in this process, and versions of Go1's policy that nobody would ship."""

import functools
import os
import re
from pathlib import Path

import numpy as np
import onnxruntime

from policyfuzz_services.campaign.backends import Backends
from policyfuzz_services.campaign.resolve import resolve
from policyfuzz_services.robot.preflight import trial
from policyfuzz_services.robot.preflight.checks import check_adapter
from policyfuzz_services.robot.preflight.fix import distinct_fixes
from policyfuzz_services.rollout.runner import Runner

_LAST_ACTION, _COMMAND = slice(33, 45), slice(45, 48)
_RATE, _ACTION_SCALE = 50, 0.5


def trial_finding(local, spec):
    """Returns the finding of the preflight's trial of a robot, on a campaign's spec."""
    # The default strategy would take seconds to import, and plays no part here.
    spec = spec.replace(strategy="random")
    backends = Backends(
        simulation=local.simulation,
        validation=local.validation,
        fuzzer=local.fuzzer,
        metrics=local.metrics,
        workers=1,
    )
    with Runner(local.simulation, 1) as runner:
        return check_adapter(resolve(spec, backends), runner, lambda step: None)[0]


def try_only(monkeypatch, pattern, one_other_in=0):
    """Has trials try only the fixes whose advice matches, and a few others. Each costs a walk."""

    def some_fixes(*arguments):
        return [
            fix
            for index, fix in enumerate(distinct_fixes(*arguments), 1)
            if re.search(pattern, fix.advice) or (one_other_in and index % one_other_in == 0)
        ]

    monkeypatch.setattr(trial, "distinct_fixes", some_fixes)


@functools.cache
def _go1():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    file = Path(os.environ["POLICYFUZZ_TEST_DATA"], "robots/playground_go1/policy.onnx")
    return onnxruntime.InferenceSession(file, options)


class Go1:
    """Go1's good policy. A subclass changes the command that it sees, or moves its targets."""

    def __init__(self):
        self.steps, self._action = 0, np.zeros(12, np.float32)

    @property
    def time(self):
        return self.steps / _RATE

    def command(self, given):
        return given

    def offsets(self):
        """Returns what is added to the joints' targets, in rad."""
        return np.zeros(12)

    def __call__(self, observation):
        seen = np.array(observation, np.float32)
        seen[_LAST_ACTION], seen[_COMMAND] = self._action, self.command(seen[_COMMAND])
        self._action = _go1().run(None, {"obs": seen[None]})[0][0]
        action = self._action + self.offsets() / _ACTION_SCALE
        self.steps += 1
        return action.astype(np.float32)


class StandsStill(Go1):
    def command(self, given):
        return 0 * given


class HalfSpeed(Go1):
    def command(self, given):
        return 0.5 * given


class IgnoresSideways(Go1):
    def command(self, given):
        return given * [1, 0, 1]


class IgnoresTurning(Go1):
    def command(self, given):
        return given * [1, 1, 0]


class DriftsSideways(Go1):
    def command(self, given):
        return np.add(given, [0, 0.25, 0])


class Veers(Go1):
    def command(self, given):
        return np.add(given, [0, 0, 0.3])


class Wobbles(Go1):
    def command(self, given):
        return np.add(given, [0, 0, 1.2 if self.time % 1 < 0.5 else -1.2])


class QuitsAfter5s(Go1):
    def command(self, given):
        return given * (self.time < 5)


class Pauses(Go1):
    def command(self, given):
        return given * (self.time % 2.5 < 1.3)


class KeepsFirstCommand(Go1):
    def command(self, given):
        if not self.steps:
            self._first = given.copy()
        return self._first


class Hops(Go1):
    def offsets(self):
        return np.tile([0, -0.5, 1], 4) * 0.22 * np.sin(2 * np.pi * 3 * self.time)


class Chatters(Go1):
    def offsets(self):
        return 0.04 * (-1) ** self.steps * np.eye(12)[7]


class ShakesAt12Hz(Go1):
    def offsets(self):
        return 0.2 * np.sin(2 * np.pi * 12 * self.time) * np.eye(12)[2]


class ShakesOnce(Go1):
    def offsets(self):
        return 0.2 * (-1) ** self.steps * (2 < self.time < 2.5) * np.eye(12)[11]
