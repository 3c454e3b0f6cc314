"""What a script did in one run: what it saw at each call of its policy, and how it drove MuJoCo."""

from dataclasses import dataclass, field
from typing import Any

from policyfuzz_services.domain.batches import Array, Arrays

DATA_FIELDS = (
    "time",
    "qpos",
    "qvel",
    "ctrl",
    "sensordata",
    "xpos",
    "xquat",
    "mocap_pos",
    "mocap_quat",
)


@dataclass(frozen=True, kw_only=True)
class Excitation:
    """How a traced run is stirred up, so that everything the script reads varies."""

    calls: int = 150
    """The number of policy steps to trace."""
    seed: int = 0
    commands: dict[int, tuple[float, float, float]] = field(default_factory=dict)
    """The speed command from each of these policy steps on; with none the script keeps its own."""
    kicks: dict[int, tuple[float, float, float]] = field(default_factory=dict)
    """What is added to the base's velocity after each of these policy steps."""
    action_noise: float = 0.0
    """The deviation of the noise on the action that the script gets back from its policy."""
    forced_actions: dict[int, float] = field(default_factory=dict)
    """The size of the random action that replaces the policy's at these steps, to show clips."""
    exports: bool = False
    """Whether the torch modules that the script builds in Python are exported."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Network:
    """One of the networks that a script calls once in each policy step."""

    kind: str
    """"torchscript", "onnx" or "module"."""
    file: str | None
    """The file from which the script loaded it, if that is known."""
    inputs: Arrays
    """Each input, by its name or else its place, with a first axis for the policy steps."""
    outputs: Arrays
    """Each output as the script got it, likewise."""
    exported: bytes | None = None
    """The module as a TorchScript file, if that was asked for and torch could trace it."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Trace:
    """One run of a script, or a recorded log of a deployment."""

    model: Any
    """The script's `MjModel` as it was at the first call of the policy."""
    scene_file: str | None
    """The file from which the script loaded the model; None if it built the model otherwise."""
    networks: list[Network]
    """In the order in which they are called. The last is the actor."""
    actions: Array
    """The actor's action at each policy step as the script got it, as (steps, size)."""
    commands: Array | None
    """The speed command at each policy step; None if its variable is not known."""
    at_calls: Arrays
    """The `DATA_FIELDS` of the script's `MjData` at each policy step, as the script left them.

    So sensors and poses are one physics step old, unless the script has brought them up to date.
    """
    before_substeps: Arrays
    """`time`, `qpos`, `qvel`, `ctrl` and `qfrc_applied` as each physics step took them."""
    substep_of_call: Array
    """How many physics steps had been taken at each policy step."""
    files_read: list[str] = field(default_factory=list)
    """The user's other files that were read: the script, its modules, a configuration, a motion."""
