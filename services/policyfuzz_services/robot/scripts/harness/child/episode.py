"""What every run of a script does at a physics step and at a network's call."""

from typing import TYPE_CHECKING, Any

from policyfuzz_services.robot.scripts.harness.child import places
from policyfuzz_services.robot.scripts.harness.child.calls import NetworkCall
from policyfuzz_services.robot.scripts.harness.messages import PROGRESS, Plan

if TYPE_CHECKING:
    from policyfuzz_services.robot.scripts.harness.child.control import Control

_SECOND = 10**9
_MOST_IDLE = 30 * _SECOND
"""The simulated time that may pass without a call of the policy."""


class Episode:
    """One run of the script, from the moment at which its process was forked."""

    def __init__(self, control: "Control", request: Any) -> None:
        self.control = control
        self.data: Any = None
        """The simulated `MjData`."""
        self.calls = self.substeps = 0
        self.stack: places.Stack = ()
        """Where the script calls its policy."""
        self._nanoseconds, self._deadline = 0, _MOST_IDLE
        self._timestep = 0

    @property
    def seconds(self) -> float:
        """The simulated time so far."""
        return self._nanoseconds / _SECOND

    def adopts(self, data: Any) -> bool:
        """Whether data that the script steps is the simulated one, which it then stays."""
        raise NotImplementedError

    def call_network(self, call: NetworkCall) -> None:
        """Runs a call of a network."""
        raise NotImplementedError

    def before_step(self, model: Any) -> None:
        """Prepares a physics step."""

    def after_step(self) -> None:
        """Follows a physics step, once that has been counted."""

    def count_step(self, model: Any) -> None:
        """Accounts for a physics step."""
        if not self._timestep:
            self._timestep = round(model.opt.timestep * _SECOND)
        self.substeps += 1
        self._nanoseconds += self._timestep
        self.control.clock.advance(self._timestep)
        if self._nanoseconds > self._deadline:
            self.control.fail(
                f"has stepped MuJoCo{places.here()} for {_MOST_IDLE // _SECOND} simulated seconds "
                "without calling its policy (TorchScript, ONNX Runtime or a torch module) in that "
                "thread. If it waits for a key or a button, make it start with the policy."
            )

    def count_call(self) -> None:
        """Accounts for a call of the policy, after which the time step is read again."""
        self.calls += 1
        self._deadline, self._timestep = self._nanoseconds + _MOST_IDLE, 0

    def show_progress(self) -> None:
        """Tells the parent now and then that a long run goes on."""
        if self.calls % 10 == 1:
            self.control.link.send(PROGRESS)


class PlannedEpisode(Episode):
    """An episode whose policy steps are known."""

    def __init__(self, control: "Control", request: Any) -> None:
        super().__init__(control, request)
        self.plan: Plan = request.plan
        control.loops.ignored_exits = self.plan.ignored_exits
        self._warm_up_calls = self.plan.warm_up_calls
        self._next_network, self._last_substep = 0, -1

    def adopts(self, data: Any) -> bool:
        if self.data is None and self.control.index_of(data) == self.plan.data:
            self.data = data
        return data is self.data

    def call_network(self, call: NetworkCall) -> None:
        place, networks = self._next_network, self.plan.networks
        self._warm_up_calls -= 1
        is_due = self._warm_up_calls < 0 and self.substeps != self._last_substep
        if not is_due or call.signature != networks[place]:
            call.run()
            return
        if self.data is None and not any(map(self.adopts, list(self.control.data_indices))):
            self.control.fail(f"calls its policy{places.here()} before it has made its MjData.")
        self._next_network = (place + 1) % len(networks)
        self.call_planned(call, place, is_actor=not self._next_network)
        if not self._next_network:
            self._last_substep = self.substeps
            self.count_call()

    def call_planned(self, call: NetworkCall, place: int, *, is_actor: bool) -> None:
        """Runs the call of the network at this place in a policy step."""
        raise NotImplementedError
