"""Reads a user's own ONNX file."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from policyfuzz_services.agent.bundle import Bundle, Description, Ports
from policyfuzz_services.agent.conversion.formats import refuse_large
from policyfuzz_services.agent.conversion.onnx_batching import batched
from policyfuzz_services.agent.conversion.onnx_ports import find_ports, is_default
from policyfuzz_services.agent.conversion.onnx_structure import Structure
from policyfuzz_services.agent.conversion.statistics_search import statistics_among
from policyfuzz_services.domain.errors import SetupError, describe
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.notices.policies import STATISTICS_UNUSED, TANH_NOT_RESCALED
from policyfuzz_services.domain.spaces import Spaces

# The layers of the actors of SAC, TQC and CrossQ, and of TD3 and DDPG, whose `predict` rescales.
_LIBRARY_ACTOR = r"(.*\.)?(latent_pi|actor\.mu)\.\d+\.weight"


class OnnxFile:
    def __init__(self, path: Path, stated: Ports, spaces: Callable[[], Spaces | None]) -> None:
        """`spaces` is called only where the graph alone leaves something open."""
        model = _load(path)
        self._path, self._spaces, self._structure = path, spaces, Structure(model.graph)
        self._ports = find_ports(self._structure, stated, spaces, path)
        ports = None if is_default(self._ports, self._structure) else self._ports
        graph = batched(model, self._ports)
        if graph and ports:
            ports = ports.replace(state={})
        description = Description(
            algorithm="ONNX",
            deterministic_because="an ONNX file has no distribution over actions",
            ports=ports,
        )
        self.bundle = Bundle(description, graph or model.SerializeToString())

    def rescaling(self) -> tuple[bool, list[Notice]]:
        """Whether to rescale actions where the user has not said, and the notices about that."""
        assert self._ports.action
        spaces = self._structure.ends_in_tanh(self._ports.action) and self._spaces()
        if not spaces or spaces.action.kind != "box":
            return False, []
        low, high = spaces.action.bounds()
        if not np.isfinite([low, high]).all() or (np.allclose(low, -1) and np.allclose(high, 1)):
            return False, []
        if any(re.fullmatch(_LIBRARY_ACTOR, name) for name in self._structure.weights):
            return True, []
        return False, [TANH_NOT_RESCALED(policy=self._path.name, low=low.min(), high=high.max())]

    def unused_statistics(self) -> list[Notice]:
        """Notices about statistics beside the file that fit an input and are not in the graph."""
        sizes = {shape[-1] for shape in self._structure.inputs.values() if shape}
        unused = [
            file.name
            for file, statistics in statistics_among(self._path.parent.glob("*.pkl")).items()
            for mean in list(statistics.means.values())[:1]
            if mean.ndim and mean.shape[-1] in sizes and not self._structure.holds(mean)
        ]
        if not unused:
            return []
        reason = "an ONNX file is given only those that are named"
        return [STATISTICS_UNUSED(policy=self._path.name, files=unused[:10], reason=reason)]


def _load(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        outside = {
            path.parent / ExternalDataInfo(tensor).location
            for tensor in model.graph.initializer
            if uses_external_data(tensor)
        }
        for file in sorted(file for file in outside if not file.is_file()):
            raise SetupError(f"{path} keeps its weights in {file.name}; put that file beside it.")
        refuse_large(path, sum(file.stat().st_size for file in {path, *outside}))
        onnx.load_external_data_for_model(model, str(path.parent))
        onnx.checker.check_model(model)
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(
            f"{path} is damaged, or is no ONNX file ({describe(error):.200})."
        ) from error
    return model
