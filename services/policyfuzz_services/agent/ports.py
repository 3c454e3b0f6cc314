"""The roles of an ONNX graph's inputs and outputs."""

from collections.abc import Iterable

from pydantic import Field

from policyfuzz_services.domain.model import Model

# The graph inputs that are not observations: sampling noise and recurrent state. The next value of
# each state is the output "next_" + its name.
NOISE_INPUT = "policy_noise"
STATE_PREFIX = "policy_state_"


class Ports(Model):
    """The roles of the inputs and outputs of a user's own ONNX graph."""

    # The output that holds the action, or a score for each choice.
    action: str | None = None
    # The observation's key for each input that is not named after it.
    inputs: dict[str, str] = Field(default_factory=dict)
    # The output with the next value of each recurrent state input. A state starts at zero.
    state: dict[str, str] = Field(default_factory=dict)
    # Inputs that are filled with one number.
    constants: dict[str, float] = Field(default_factory=dict)

    def observation_inputs(self, inputs: Iterable[str]) -> list[str]:
        """Returns those of a graph's inputs that are not state, constants or sampling noise."""
        names = (name for name in inputs if name not in self.state and name not in self.constants)
        return [name for name in names if not name.startswith((NOISE_INPUT, STATE_PREFIX))]
