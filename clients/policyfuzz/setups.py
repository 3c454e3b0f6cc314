"""A campaign as a user states it: a file, flags or arguments, and perhaps live objects."""

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from policyfuzz.documents import read_document
from policyfuzz_services.agent.conversion.sources import (
    PolicySource,
    convert,
    of_function,
    of_model,
)
from policyfuzz_services.core.bundled import bundled_agents
from policyfuzz_services.core.code import LIVE, CodeAccess, anchor
from policyfuzz_services.core.errors import SetupError, suggest
from policyfuzz_services.core.files import within
from policyfuzz_services.core.spec import (
    NO_POLICY,
    CampaignSettings,
    CampaignSpec,
    EnvironmentSpec,
    PolicySpec,
)

_ROLES = ("agent", "validator")
# Keys of a campaign file's `env` that may be given on their own as options.
_ENV_KEYS = set(EnvironmentSpec.model_fields) - {"name"}
# An option also overrides the other way of saying the same thing.
_RIVALS = {"tests": "time", "time": "tests", "env_seed": "vary_env_seed"}


class CampaignFile(CampaignSettings):
    agent: PolicySource | None = None
    validator: PolicySource | None = None
    out: str | None = None


@dataclass(frozen=True)
class Setup:
    stated: CampaignFile
    live: dict[str, Any]
    trust_code: bool

    @classmethod
    def of(
        cls,
        file: Path | str | None,
        options: Mapping[str, Any],
        trust_code: bool,
        kind: type[CampaignFile] = CampaignFile,
    ) -> "Setup":
        """Options override the file; one that is None is not given."""
        given = {key: value for key, value in options.items() if value is not None}
        live = take_live_objects(given)
        statistics = given.pop("statistics", None)
        given = _nested(given)
        # Alone first, so that a wrong option is not blamed on the file.
        kind.parse(_merged({"env": "any"}, given), "Invalid option")
        document = read_document(Path(file)) if file else {}
        if "env" not in document and "name" not in given.get("env", {}) and not file:
            raise SetupError("Name an environment with --env, such as --env mountain-car.")
        stated = kind.parse(_merged(document, given), str(file or "Invalid option"))
        stated = _anchored(stated, given, Path(file).parent if file else Path())
        if statistics:
            if not stated.agent:
                raise SetupError("--statistics belongs to an agent; name that with --agent.")
            agent = stated.agent.replace(statistics=within(Path(), str(statistics)))
            stated = stated.replace(agent=agent)
        return cls(stated, live, trust_code)

    @property
    def code(self) -> CodeAccess:
        """Code that users name themselves may run; code inside a model file needs `trust_code`."""
        return code_access(self.live, trusted=True)

    def spec(self, upload: Callable[[bytes], str]) -> CampaignSpec:
        """Converts the policies, and hands their bundles to `upload`."""
        policies = {role: self._policy(getattr(self.stated, role), upload) for role in _ROLES}
        settings = {name: getattr(self.stated, name) for name in CampaignSettings.model_fields}
        return CampaignSpec.model_validate(settings | policies)

    def _policy(
        self, named: PolicySource | None, upload: Callable[[bytes], str]
    ) -> PolicySpec | None:
        if named is None:
            return None
        source = named.source
        if source == NO_POLICY or (source in bundled_agents() and not named.changes_bundle):
            policy = source
        elif source in self.live:
            item = self.live[source]
            bundle = of_model(item) if _is_model(item) else of_function(source)
            policy = upload(named.applied_to(bundle).to_bytes())
        else:
            policy = upload(convert(named, self.trust_code).to_bytes())
        wrappers = named.wrappers or []
        return PolicySpec(
            policy=policy, source=source, stochastic=named.stochastic, wrappers=wrappers
        )


def take_live_objects(options: dict[str, Any]) -> dict[str, Any]:
    """Replaces each Python object among the options by a name, and returns the objects by name."""
    live = {}
    for key in ("env", "crash", "descriptor", *_ROLES):
        value = options.get(key)
        if key == "env" and hasattr(value, "observation_space") and not isinstance(value, type):
            raise SetupError(
                "Each episode gets a new environment, so pass a function that makes one, such as "
                "env=lambda: gymnasium.make('CartPole-v1')."
            )
        if callable(value) or _is_model(value):
            name = LIVE + key
            live[name] = value
            options[key] = {"function": name} if key == "crash" else name
    return live


def code_access(live: dict[str, Any], trusted: bool) -> CodeAccess:
    """A model reaches the workers as a bundle, so only the functions go along."""
    return CodeAccess(trusted, {name: item for name, item in live.items() if not _is_model(item)})


def stored_code(trusted: bool, live: dict[str, Any], others: Iterable[str] = ()) -> CodeAccess:
    """What may run for a stored campaign. `others` are the caller's options, for the message."""
    known = ("env", "agent", "validator", "crash", "descriptor")
    for name in live.keys() - known:
        raise SetupError(f"There is no option {name!r}; {suggest(name, [*known, *others])}")
    return code_access(take_live_objects(live), trusted)


def _is_model(item: object) -> bool:
    library = sys.modules.get("stable_baselines3.common.base_class")
    return library is not None and isinstance(item, library.BaseAlgorithm)


def _as_mapping(env: Any) -> Any:
    return {"name": env} if isinstance(env, str) else env


def _nested(options: dict[str, Any]) -> dict[str, Any]:
    nested = {key: value for key, value in options.items() if key not in _ENV_KEYS}
    env = _as_mapping(options.get("env", {}))
    if not isinstance(env, dict):
        raise SetupError(f"env should be a name, a dictionary or a function, not {env!r:.60}.")
    if env := env | {key: options[key] for key in _ENV_KEYS & options.keys()}:
        nested["env"] = env
    if "out" in nested:
        nested["out"] = str(nested["out"])
    return nested


def _merged(document: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    overridden = {_RIVALS[key] for key in given if key in _RIVALS}
    merged = {key: value for key, value in document.items() if key not in overridden} | given
    env = _as_mapping(document.get("env"))
    if isinstance(env, dict) and "env" in given:
        merged["env"] = env | given["env"]
        if isinstance(inputs := env.get("inputs"), dict) and "inputs" in given["env"]:
            changed = {
                name: (inputs[name] if isinstance(inputs.get(name), dict) else {}) | change
                for name, change in given["env"]["inputs"].items()
            }
            merged["env"]["inputs"] = inputs | changed
    return merged


def _anchored(stated: CampaignFile, given: dict[str, Any], beside_file: Path) -> CampaignFile:
    """Makes paths absolute: an option's from the working directory, the file's from the file."""

    def folder(key: str) -> Path:
        return Path() if key in given or key in given.get("env", {}) else beside_file

    env, crash = stated.env, stated.env.crash
    if crash and crash.function:
        crash = crash.replace(function=anchor(crash.function, folder("crash")))
    env = env.replace(
        name=anchor(env.name, folder("name")),
        crash=crash,
        descriptor=env.descriptor and anchor(env.descriptor, folder("descriptor")),
        wrappers=[w.replace(name=anchor(w.name, folder("wrappers"))) for w in env.wrappers],
    )
    return stated.replace(
        env=env,
        agent=stated.agent and stated.agent.anchored(folder("agent")),
        validator=stated.validator and stated.validator.anchored(folder("validator")),
        out=stated.out and within(folder("out"), stated.out),
    )
