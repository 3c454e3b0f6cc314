"""What a result was measured on. A stored result is reused only under the same identity."""

import hashlib

from policyfuzz_services.domain.model import Model, omitted_unless_set
from policyfuzz_services.domain.spec import ResolvedSpec


class Identity(Model):
    spec: str
    """A hash of the environment, the agent's bundle and the rule for environment seeds."""
    versions: dict[str, str]
    code: dict[str, str] = omitted_unless_set({})
    """A hash for each module and live object of the user's."""

    @classmethod
    def of(cls, spec: ResolvedSpec, versions: dict[str, str], code: dict[str, str]) -> "Identity":
        subject = spec.model_dump_json(
            include={"env", "agent", "env_seed", "vary_env_seed"},
            exclude={"agent": {"source", "notices"}},
        )
        digest = hashlib.sha256(subject.encode()).hexdigest()[:16]
        return cls(spec=digest, versions=versions, code=code)

    def has_code_of(self, other: "Identity") -> bool:
        """Whether the code and the libraries that both have recorded are the same."""
        own, others = self.versions | self.code, other.versions | other.code
        return all(own[name] == others[name] for name in own.keys() & others.keys())
