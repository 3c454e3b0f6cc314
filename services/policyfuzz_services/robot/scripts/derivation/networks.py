"""Splits the inputs of a script's networks into observation groups, and names their files."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.spaces import OBSERVATION
from policyfuzz_services.robot.scripts.trace import Network, Trace
from policyfuzz_services.robot.tasks.tracking.motion_files import TIME_INPUT


@dataclass(frozen=True)
class Stretch:
    """Some successive columns of one input of one of a script's networks."""

    network: int
    input: str
    start: int
    stop: int

    def values(self, trace: Trace) -> Array:
        """Returns the columns, with a row for each step of a trace."""
        return _flat(trace.networks[self.network].inputs[self.input])[:, self.start : self.stop]


class Wiring:
    """Which inputs of the networks are observed, and which come from a network."""

    def __init__(self, trace: Trace, action_output: str, holds_motion: bool) -> None:
        """Reads the wiring off a run with noisy actions, in which all that can vary does."""
        self._trace, self._action_output = trace, action_output
        self.groups: dict[str, Stretch] = {}
        """Where the script has the values of each observation group."""
        self._encoders: dict[str, tuple[int, str]] = {}
        self._states: list[dict[str, str]] = []
        self._feeds: list[dict[str, list[Any]]] = []
        for place, network in enumerate(trace.networks):
            self._states.append(self._find_states(network))
            # A campaign gives a tracking graph its frame, if its action needs that.
            skipped = {*self._states[-1], *([TIME_INPUT] if holds_motion else [])}
            names = [name for name in network.inputs if name not in skipped]
            self._feeds.append({name: self._split(place, name) for name in names})
        if len(self.groups) == 1:
            ((old, stretch),) = self.groups.items()
            self.groups = {OBSERVATION: stretch}
            for parts in (parts for feeds in self._feeds for parts in feeds.values()):
                parts[:] = [OBSERVATION if part == old else part for part in parts]

    def agent_keys(self, files: Sequence[Path]) -> dict[str, Any]:
        """Returns the keys of the campaign file's `agent`, given the file of each network."""
        actor = self._network_keys(len(self._feeds) - 1, files[-1])
        if "onnx" in actor and len(self._actor.outputs) > 1:
            actor["onnx"] = {"action": self._action_output} | actor["onnx"]
        encoders = {}
        for name, (place, output) in self._encoders.items():
            keys, network = self._network_keys(place, files[place]), self._trace.networks[place]
            if len(network.outputs) > 1:
                keys["output"] = output if network.kind == "onnx" else int(output)
            encoders[name] = _stated(keys)
        return _stated(actor | {"encoders": encoders})

    @property
    def _actor(self) -> Network:
        """The network that gives the action."""
        return self._trace.networks[-1]

    def _network_keys(self, place: int, file: Path) -> dict[str, Any]:
        """Returns the keys of a network: its file, and what feeds it."""
        network, feeds = self._trace.networks[place], self._feeds[place]
        keys: dict[str, Any] = {"source": file}
        if network.kind == "onnx":
            keys["onnx"] = _stated({"state": self._states[place]})
        if self._encoders and len(feeds) == 1:
            (keys["inputs"],) = feeds.values()
        elif network.kind == "onnx" and (self._encoders or len(feeds) > 1):
            keys["inputs"] = feeds
        return keys

    def _find_states(self, network: Network) -> dict[str, str]:
        """Returns the output that each input of a network repeats from the step before, if any."""
        return {
            name: output
            for name, values in network.inputs.items()
            for output, results in network.outputs.items()
            if (network is not self._actor or output != self._action_output)
            and np.ptp(_flat(values), axis=0).any()
            and np.array_equal(_flat(values)[1:], _flat(results)[:-1])
        }

    def _split(self, place: int, name: str) -> list[Any]:
        """Returns the groups and the encoders' outputs that are joined into one input."""
        values = _flat(self._trace.networks[place].inputs[name]).astype(np.float32)
        computed = {
            column.tobytes(): (earlier, output, index)
            for earlier, network in enumerate(self._trace.networks[:place])
            for output, results in network.outputs.items()
            for index, column in enumerate(_flat(results).astype(np.float32).T)
            if np.ptp(column)
        }
        origins = [computed.get(column.tobytes()) for column in values.T]
        keys = [origin and (*origin[:2], origin[2] - at) for at, origin in enumerate(origins)]
        parts, start = list[Any](), 0
        for key, members in groupby(keys):
            stop = start + len(list(members))
            if key is None:
                parts.append(self._group_name(Stretch(place, name, start, stop)))
            else:
                parts.append(self._encoder_part(*key[:2], start + key[2], stop + key[2]))
            start = stop
        return parts

    def _group_name(self, stretch: Stretch) -> str:
        """Returns the name of the group with these values, which is added if it is new."""
        for name, known in self.groups.items():
            if np.array_equal(known.values(self._trace), stretch.values(self._trace)):
                return name
        is_usable = stretch.input.isidentifier() and stretch.input not in self.groups
        name = stretch.input if is_usable else f"input_{len(self.groups)}"
        self.groups[name] = stretch
        return name

    def _encoder_part(self, place: int, output: str, start: int, stop: int) -> Any:
        """Returns the keys for some of the values in an encoder's output."""
        known = {origin: name for name, origin in self._encoders.items()}
        name = known.get((place, output), f"latent_{len(known)}" if known else "latent")
        self._encoders[name] = place, output
        if stop - start == self._trace.networks[place].outputs[output][0].size:
            return name
        return {"name": name, "start": start, "stop": stop}


def _flat(values: Array) -> Array:
    """Returns the values of each step as one row."""
    return values.reshape(len(values), -1)


def _stated(keys: dict[str, Any]) -> dict[str, Any]:
    """Returns some keys without those that are empty."""
    return {key: value for key, value in keys.items() if value != {}}
