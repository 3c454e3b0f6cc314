"""A trained monitor, and its file: a JSON description and an ONNX graph. See docs/monitor.md."""

import hashlib
from functools import cached_property
from pathlib import Path

import numpy as np
import onnxruntime
import safetensors.numpy
from pydantic import Field
from safetensors import SafetensorError

from policyfuzz_services.agent.bundle import refuse_external_data
from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import LimitError, NewerFormatError, SetupError, describe
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.spaces import Spaces
from policyfuzz_services.jobs.monitor.models import MonitorKind
from policyfuzz_services.monitor.steps import Tape
from policyfuzz_services.monitor.threshold_baseline import ThresholdBaseline
from policyfuzz_services.runtime.files import parse_document, write_atomically
from policyfuzz_services.simulation.environments.gymnasium.states import StateEncoder

FORMAT = 1
SUFFIX = ".safetensors"

_PARTS = ("monitor", "graph", "seen")
_ROWS_AT_ONCE = 256
_FATAL_ONLY = 4


class Description(Model):
    format: int = FORMAT
    model: MonitorKind
    env: str
    agent: str
    """The SHA-256 of its bundle."""
    strategy: str | None
    """Whose episodes it learned from; None for all that there were."""
    spaces: Spaces
    window: int = Field(ge=1, le=1_024)
    first_step: int = Field(ge=0)
    """Before this step the risk is 0."""
    threshold: float = Field(ge=0, le=1)
    """A risk above this raises the alarm."""
    lead: int
    false_alarms: float | None
    """The rate that the threshold was set for."""
    tripwire: ThresholdBaseline | None
    """The threshold baseline, under the key that stored monitors have for it."""
    training: dict[str, int | float]


class Network:
    """Threads may share it."""

    def __init__(self, graph: bytes, window: int, first_step: int = 0) -> None:
        self.graph = graph
        self.window = window
        self.first_step = first_step
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = _FATAL_ONLY
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self._reads_clock = any(node.name == "steps" for node in self._session.get_inputs())

    def risks(self, windows: Array, steps: Array) -> Array:
        clock = {"steps": steps.astype(np.float32)} if self._reads_clock else {}
        (logits,) = self._session.run(["logit"], {"rows": windows, **clock})
        # In float64, where high risks stay apart for much longer before they all round to 1.
        risks = np.exp(-np.logaddexp(0, -logits.astype(np.float64)))
        return np.where(steps >= self.first_step, risks, 0.0)

    def risks_at(self, episode: Array, steps: Array) -> Array:
        """The risks at some steps of a recorded episode."""
        tape, pieces = Tape([episode]), np.array_split(steps, len(steps) // _ROWS_AT_ONCE + 1)
        return np.concatenate(
            [self.risks(tape.windows(np.zeros_like(p), p, self.window), p) for p in pieces]
        )

    def follow(self, episode: Array) -> Array:
        """The risk after the reset and after each step."""
        return self.risks_at(episode, np.arange(len(episode)))


class Monitor:
    def __init__(self, description: Description, graph: bytes, seen: Array) -> None:
        """`seen` holds the hashes of the roots and trajectories that shaped it."""
        self.description = description
        self.network = Network(graph, description.window, description.first_step)
        self.seen = seen
        self.states = StateEncoder(description.spaces)
        self.features = len(self.states.low) + description.spaces.action.size

    @cached_property
    def name(self) -> str:
        """Tells it from every other monitor."""
        return _checksum(self._parts()).hex()[:8]

    def save(self, file: Path) -> None:
        parts = self._parts()
        parts["checksum"] = _checksum(parts)
        tensors = {name: np.frombuffer(part, np.uint8) for name, part in parts.items()}
        write_atomically(file, safetensors.numpy.save(tensors))

    @classmethod
    def load(cls, file: Path) -> "Monitor":
        parts = _read(file)
        try:
            description = parse_document(parts["monitor"], Description, str(file))
            if _checksum(parts) != parts["checksum"]:
                raise ValueError("its checksum is wrong")
            refuse_external_data(parts["graph"])
            seen = np.frombuffer(parts["seen"], "<u8")
            monitor = cls(description, parts["graph"], seen)
            if monitor.network.follow(np.zeros((2, monitor.features), np.float32)).shape != (2,):
                raise ValueError("its graph should give one logit for each window")
        except NewerFormatError:
            raise
        # The errors of ONNX Runtime have no narrower base.
        except Exception as error:
            raise SetupError(
                f"{file} is damaged ({describe(error):.100}); copy or train it again."
            ) from error
        return monitor

    def refuse_other(self, spaces: Spaces) -> None:
        if _layout(spaces) != _layout(own := self.description.spaces):
            raise SetupError(
                f"The monitor takes {own}, but the environment has {spaces}; give it the "
                f"environment as the agent saw it in {self.description.env}, wrappers included."
            )

    def _parts(self) -> dict[str, bytes]:
        description, seen = self.description.model_dump_json(), self.seen.astype("<u8")
        parts = (description.encode(), self.network.graph, seen.tobytes())
        return dict(zip(_PARTS, parts, strict=True))


def _read(file: Path) -> dict[str, bytes]:
    advice = "name a file that policyfuzz monitor train wrote"
    try:
        if file.stat().st_size > limits.MODEL_BYTES:
            raise LimitError(f"{file} is too large to be a monitor; {advice}.")
        parts = {
            name: bytes(part["data"]) for name, part in safetensors.deserialize(file.read_bytes())
        }
    except OSError as error:
        raise SetupError(f"Cannot read {file} ({error.strerror}); {advice}.") from error
    except SafetensorError as error:
        raise SetupError(f"{file} is damaged, or is no monitor; {advice}.") from error
    if "monitor" not in parts:
        raise SetupError(f"{file} is no monitor; {advice}.")
    return parts


def _checksum(parts: dict[str, bytes]) -> bytes:
    return hashlib.sha256(b"".join(parts[name] for name in _PARTS)).digest()


def _layout(spaces: Spaces) -> tuple[dict[str, str], str]:
    """Kinds and shapes; bounds and the order of keys do not matter to a monitor."""
    return {spec.name: str(spec) for spec in spaces.observations}, str(spaces.action)
