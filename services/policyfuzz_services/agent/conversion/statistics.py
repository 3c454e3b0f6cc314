"""VecNormalize's observation statistics: reading them, and freezing them into a bundle."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from policyfuzz_services.agent.bundle import Bundle, Normalisation
from policyfuzz_services.agent.conversion import safe_unpickling
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import SetupError, describe
from policyfuzz_services.domain.spaces import OBSERVATION


@dataclass(frozen=True)
class Statistics:
    # None if only rewards were normalised.
    settings: Normalisation | None = None
    means: Arrays = field(default_factory=dict)
    variances: Arrays = field(default_factory=dict)
    # How many observations they summarise, and the last of them, not normalised.
    count: float = 0
    latest: Arrays = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Statistics":
        """Reads a vecnormalize.pkl as data."""
        try:
            return cls.of(safe_unpickling.read(path.read_bytes()).state)
        except Exception as error:
            raise SetupError(
                f"{path} is incomplete, or was not saved by VecNormalize ({describe(error):.200})."
            ) from error

    @classmethod
    def of(cls, attributes: Mapping[str, Any]) -> "Statistics":
        """Takes the attributes of a VecNormalize, live or inert."""
        latest = observations_by_key(attributes.get("old_obs"))
        if not attributes["norm_obs"]:
            return cls(latest=latest)
        running = attributes["obs_rms"]
        by_key = running if isinstance(running, dict) else {OBSERVATION: running}
        fields = {
            k: m.state if isinstance(m, safe_unpickling.Inert) else vars(m)
            for k, m in by_key.items()
        }

        def column(name: str) -> Arrays:
            return {
                k: np.array(safe_unpickling.numbers(f[name]), np.float64) for k, f in fields.items()
            }

        settings = Normalisation(
            keys=list(by_key),
            clip=safe_unpickling.numbers(attributes["clip_obs"]),
            epsilon=safe_unpickling.numbers(attributes["epsilon"]),
        )
        count = max(map(float, column("count").values()), default=0)
        return cls(settings, column("mean"), column("var"), count, latest)

    def normalise(self, key: str, batch: Array) -> Array:
        if not self.settings or key not in self.means:
            return batch
        scaled = (batch - self.means[key]) / np.sqrt(self.variances[key] + self.settings.epsilon)
        return np.asarray(np.clip(scaled, -self.settings.clip, self.settings.clip))

    def frozen_into(self, bundle: Bundle) -> Bundle:
        """Replaces any statistics that the bundle has."""
        arrays = {
            k: v for k, v in bundle.arrays.items() if not k.startswith(("mean/", "variance/"))
        }
        for key in self.means:
            arrays |= {f"mean/{key}": self.means[key], f"variance/{key}": self.variances[key]}
        description = bundle.description.replace(normalisation=self.settings)
        return replace(bundle, description=description, arrays=arrays)


def observations_by_key(value: Any) -> Arrays:
    """Takes a batch of observations, live or inert; anything else gives no keys."""
    parts = value if isinstance(value, dict) else {OBSERVATION: value}
    arrays = {key: safe_unpickling.numbers(part) for key, part in parts.items()}
    return {key: part for key, part in arrays.items() if isinstance(part, np.ndarray) and part.size}
