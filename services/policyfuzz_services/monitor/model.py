"""A trained monitor, and its file: a JSON description and an ONNX graph. See docs/monitor.md.

A monitor sees an episode as rows, one for the reset and one for each step. A row is the recorded
state followed by the action that led to it, which after a reset is zero.
"""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeAlias, get_args

import numpy as np
import onnxruntime
import safetensors.numpy
from pydantic import Field
from safetensors import SafetensorError

from policyfuzz_services.agent.bundle import refuse_external_data
from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import LimitError, NewerFormatError, SetupError, describe
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.spaces import OBSERVATION, Spaces, TensorSpec
from policyfuzz_services.runtime.files import parse_document
from policyfuzz_services.simulation.environments.gymnasium.states import StateEncoder

FORMAT = 1
SUFFIX = ".safetensors"

Side: TypeAlias = Literal["above", "below", "beyond"]

_PARTS = ("monitor", "graph", "seen")
_ROWS_AT_ONCE = 256
_LOG_FATAL_ONLY = 4
# An infinite observation is legal, but a network would turn it into NaN.
_LARGEST = np.float32(1e9)


def monitored_spaces(info: EnvironmentInfo) -> Spaces:
    """Returns the spaces that a monitor takes: the environment's, or its recorded state's.

    The two differ if the environment records another state than its observation.
    """
    if len(StateEncoder(info.spaces).low) == info.state_size:
        return info.spaces
    state = TensorSpec(
        name=OBSERVATION,
        kind="box",
        dtype="float32",
        shape=(info.state_size,),
        low=info.state_low,
        high=info.state_high,
    )
    return info.spaces.replace(observations=[state])


def monitor_rows(states: Array, actions: Array) -> Array:
    """Returns each state followed by the action that led to it, as finite float32 rows."""
    rows = np.concatenate([states, actions.reshape(len(actions), -1)], axis=1, dtype=np.float32)
    return np.asarray(np.minimum(np.maximum(rows, -_LARGEST), _LARGEST))


class JoinedEpisodes:
    """The rows of several episodes end to end, from which windows are cut."""

    def __init__(self, episodes: Sequence[Array]) -> None:
        self.lengths = np.array([len(episode) for episode in episodes])
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.rows = np.concatenate(episodes)

    def windows(self, episodes: Array, steps: Array, length: int) -> Array:
        """Returns the `length` rows up to each step, oldest first; the reset's row fills gaps."""
        reach = np.maximum(steps[:, None] + np.arange(1 - length, 1), 0)
        return np.asarray(self.rows.take(self.starts[episodes, None] + reach, axis=0))


class ThresholdBaseline(Model):
    """The baseline that a monitor has to beat: a threshold on one number of the observation."""

    column: int = Field(ge=0)
    side: Side
    level: float = 0.0
    """What `signal` has to exceed for an alarm."""

    def signal(self, episode: Array) -> Array:
        """Returns the watched number at each step, with the sign that makes higher worse."""
        return _toward_side(episode[:, self.column], self.side)

    def __str__(self) -> str:
        level = -self.level if self.side == "below" else self.level
        sign = "±" if self.side == "beyond" else ""
        return f"observation[{self.column}] {self.side} {sign}{level:.3g}"


def best_threshold_baseline(
    crashes: Sequence[Array], passes: Sequence[Array], columns: int, lead: int, rate: float
) -> ThresholdBaseline:
    """Returns the column and side that warn of the most crashes in time, without a level yet.

    Each is tried at the level that gives a false alarm in the share `rate` of the passes.
    """

    def peaks(episodes: Sequence[Array], side: Side) -> Array:
        """Returns each episode's most extreme value of each column, toward one side."""
        return np.array([_toward_side(rows[:, :columns], side).max(axis=0) for rows in episodes])

    in_time = [rows[: len(rows) - lead] for rows in crashes if len(rows) > lead]
    sides = get_args(Side)
    caught = [
        (peaks(in_time, side) > np.quantile(peaks(passes, side), 1 - rate, axis=0)).sum(axis=0)
        for side in sides
    ]
    side, column = divmod(int(np.argmax(caught)), columns)
    return ThresholdBaseline(column=column, side=sides[side])


class MonitorDescription(Model):
    """What a monitor's file says about it."""

    format: int = FORMAT
    model: Literal["early", "todynet"]
    env: str
    agent: str
    """The SHA-256 of the agent's bundle."""
    strategy: str | None
    """The strategy whose episodes it learned from; None for all that there were."""
    spaces: Spaces
    window: int = Field(ge=1, le=1_024)
    """How many of the latest rows the network sees."""
    first_step: int = Field(ge=0)
    """The first step that is assessed. Before it the risk is 0."""
    threshold: float = Field(ge=0, le=1)
    """The risk above which the alarm goes on."""
    lead: int
    false_alarms: float | None
    """The rate that the threshold was set for."""
    tripwire: ThresholdBaseline | None
    """The threshold baseline, under the key that stored monitors have for it."""
    training: dict[str, int | float]


class Network:
    """A monitor's ONNX graph, which maps windows of rows to risks. Threads may share it."""

    def __init__(self, graph: bytes, window: int, first_step: int = 0) -> None:
        """Loads a graph that reads `window` steps at a time. The risk is 0 before `first_step`."""
        self.graph = graph
        self.window = window
        self.first_step = first_step
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = _LOG_FATAL_ONLY
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self._reads_clock = any(node.name == "steps" for node in self._session.get_inputs())

    def risks(self, windows: Array, steps: Array) -> Array:
        """Returns the risk, from 0 to 1, of each window, given the number of its last step."""
        clock = {"steps": steps.astype(np.float32)} if self._reads_clock else {}
        (logits,) = self._session.run(["logit"], {"rows": windows, **clock})
        # In float64, where high risks stay apart for much longer before they all round to 1.
        risks = np.exp(-np.logaddexp(0, -logits.astype(np.float64)))
        return np.where(steps >= self.first_step, risks, 0.0)

    def risks_at(self, episode: Array, steps: Array) -> Array:
        """Returns the risks at some steps of a recorded episode."""
        joined = JoinedEpisodes([episode])
        pieces = np.array_split(steps, len(steps) // _ROWS_AT_ONCE + 1)
        risks = [self.risks(joined.windows(np.zeros_like(p), p, self.window), p) for p in pieces]
        return np.concatenate(risks)

    def episode_risks(self, episode: Array) -> Array:
        """Returns the risk after the reset and after each step of a recorded episode."""
        return self.risks_at(episode, np.arange(len(episode)))


class Monitor:
    """A trained safety monitor.

    Args:
        seen: The hashes of the root inputs and the trajectories that shaped it.
    """

    def __init__(self, description: MonitorDescription, graph: bytes, seen: Array) -> None:
        self.description = description
        self.network = Network(graph, description.window, description.first_step)
        self.seen = seen
        self.states = StateEncoder(description.spaces)
        self.features = len(self.states.low) + description.spaces.action.size

    @cached_property
    def fingerprint(self) -> str:
        """A short hash of the contents, which tells this monitor from every other."""
        return _checksum(self._serialise_parts()).hex()[:8]

    def to_bytes(self) -> bytes:
        """Returns the contents of the monitor's file."""
        parts = self._serialise_parts()
        parts["checksum"] = _checksum(parts)
        tensors = {name: np.frombuffer(part, np.uint8) for name, part in parts.items()}
        return safetensors.numpy.save(tensors)

    @classmethod
    def load(cls, file: Path) -> "Monitor":
        """Reads a monitor's file, and raises `SetupError` if it is damaged or is none."""
        parts = _read_parts(file)
        try:
            description = parse_document(parts["monitor"], MonitorDescription, str(file))
            if _checksum(parts) != parts["checksum"]:
                raise ValueError("its checksum is wrong")
            refuse_external_data(parts["graph"])
            monitor = cls(description, parts["graph"], np.frombuffer(parts["seen"], "<u8"))
            two_rows = np.zeros((2, monitor.features), np.float32)
            if monitor.network.episode_risks(two_rows).shape != (2,):
                raise ValueError("its graph should give one logit for each window")
        except NewerFormatError:
            raise
        # The errors of ONNX Runtime have no narrower base.
        except Exception as error:
            raise SetupError(
                f"{file} is damaged ({describe(error):.100}); copy or train it again."
            ) from error
        return monitor

    def refuse_other_spaces(self, spaces: Spaces) -> None:
        """Raises `SetupError` if an environment's spaces are not those that the monitor takes."""
        if _kinds_and_shapes(spaces) != _kinds_and_shapes(expected := self.description.spaces):
            raise SetupError(
                f"The monitor takes {expected}, but the environment has {spaces}; give it the "
                f"environment as the agent saw it in {self.description.env}, wrappers included."
            )

    def _serialise_parts(self) -> dict[str, bytes]:
        """Returns the description, the graph and the seen hashes, by their names in the file."""
        description, seen = self.description.model_dump_json(), self.seen.astype("<u8")
        parts = (description.encode(), self.network.graph, seen.tobytes())
        return dict(zip(_PARTS, parts, strict=True))


def _read_parts(file: Path) -> dict[str, bytes]:
    """Returns the parts of a monitor's file by name, not yet checked against the checksum."""
    advice = "name a file that policyfuzz monitor train wrote"
    try:
        if file.stat().st_size > limits.MODEL_BYTES:
            raise LimitError(f"{file} is too large to be a monitor; {advice}.")
        tensors = safetensors.deserialize(file.read_bytes())
    except OSError as error:
        raise SetupError(f"Cannot read {file} ({error.strerror}); {advice}.") from error
    except SafetensorError as error:
        raise SetupError(f"{file} is damaged, or is no monitor; {advice}.") from error
    parts = {name: bytes(tensor["data"]) for name, tensor in tensors}
    if "monitor" not in parts:
        raise SetupError(f"{file} is no monitor; {advice}.")
    return parts


def _checksum(parts: dict[str, bytes]) -> bytes:
    """Returns the SHA-256 of the description, the graph and the seen hashes."""
    return hashlib.sha256(b"".join(parts[name] for name in _PARTS)).digest()


def _kinds_and_shapes(spaces: Spaces) -> tuple[dict[str, str], str]:
    """Returns what matters of spaces to a monitor: neither bounds nor the order of keys."""
    return {spec.name: str(spec) for spec in spaces.observations}, str(spaces.action)


def _toward_side(values: Array, side: Side) -> Array:
    """Returns the values for "above", their negatives for "below", and their sizes for "beyond"."""
    if side == "beyond":
        return np.asarray(np.abs(values))
    return values if side == "above" else -values
