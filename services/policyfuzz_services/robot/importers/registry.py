"""The formats of deployment files, and the choice of the one that a file has."""

from pathlib import Path
from typing import Any

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.importers.deployment_file import Deployment
from policyfuzz_services.robot.importers.io_descriptors import IoDescriptors
from policyfuzz_services.robot.importers.leapp import Leapp
from policyfuzz_services.robot.importers.legged_gym import LeggedGym
from policyfuzz_services.robot.importers.rl_sar import RlSar
from policyfuzz_services.robot.importers.unitree import UnitreeDeployment

FORMATS: tuple[type[Deployment], ...] = (LeggedGym, UnitreeDeployment, RlSar, IoDescriptors, Leapp)
# The files that people name by mistake, by a key of theirs, and the right one.
_NEIGHBOURS = {
    "FSM": "the policy's params/deploy.yaml",
    "fixed_kp": "the policy's config.yaml, in a folder beside this file",
    "terminations": "the run's params/deploy.yaml, its IO descriptors or its LEAPP export",
}


def read_deployment(file: Path, document: dict[str, Any]) -> Deployment:
    """Returns the deployment that a file's `document` describes, in whichever format it has."""
    for kind in FORMATS:
        if kind.recognises(document):
            return kind(file, document)
    keys = {*document, *(key for part in document.values() if type(part) is dict for key in part)}
    advice = next((f" Name {right}." for key, right in _NEIGHBOURS.items() if key in keys), "")
    known = ", ".join(kind.FORMAT for kind in FORMATS)
    raise SetupError(
        f"it is no deployment file of a format that policyfuzz knows: {known}.{advice}"
    )
