"""Freezes VecNormalize's observation statistics into a bundle."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from policyfuzz_services.agent.bundle import Bundle, Normalisation
from policyfuzz_services.agent.conversion import inert
from policyfuzz_services.core.errors import SetupError, describe
from policyfuzz_services.core.spaces import OBSERVATION


def with_saved_statistics(bundle: Bundle, path: Path) -> Bundle:
    """Reads a vecnormalize.pkl as data."""
    try:
        return with_statistics(bundle, inert.read(path.read_bytes()).state)
    except Exception as error:
        raise SetupError(
            f"{path} is damaged, or was not saved by VecNormalize ({describe(error):.200})."
        ) from error


def with_statistics(bundle: Bundle, attributes: Mapping[str, Any]) -> Bundle:
    """Takes the attributes of a VecNormalize, live or inert."""
    if not attributes["norm_obs"]:
        return bundle
    running = attributes["obs_rms"]
    by_key = running if isinstance(running, dict) else {OBSERVATION: running}
    arrays = dict(bundle.arrays)
    for key, moments in by_key.items():
        fields = moments.state if isinstance(moments, inert.Inert) else vars(moments)
        arrays[f"mean/{key}"] = np.array(inert.numbers(fields["mean"]), dtype=np.float64)
        arrays[f"variance/{key}"] = np.array(inert.numbers(fields["var"]), dtype=np.float64)
    normalisation = Normalisation(
        keys=list(by_key),
        clip=inert.numbers(attributes["clip_obs"]),
        epsilon=inert.numbers(attributes["epsilon"]),
    )
    description = bundle.description.replace(normalisation=normalisation)
    return replace(bundle, description=description, arrays=arrays)
