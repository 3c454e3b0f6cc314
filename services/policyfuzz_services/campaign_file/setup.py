"""A campaign as a user states it: a file, flags or arguments, and perhaps live objects."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import field_validator

from policyfuzz_services.agent.conversion.convert import (
    ConvertedPolicy,
    LocatedPolicy,
    convert_located,
    convert_model,
    locate,
    with_recorded_robot,
)
from policyfuzz_services.agent.conversion.policy_source import PolicySource
from policyfuzz_services.agent.conversion.rl_zoo import differences, with_recorded
from policyfuzz_services.agent.conversion.target_environment import Describe, TargetEnvironment
from policyfuzz_services.agent.notices import (
    ENV_KWARGS_ADDED,
    ENVIRONMENT_RETIRED,
    VALIDATOR_IN_DOUBT,
)
from policyfuzz_services.campaign_file.live_objects import LIVE_OPTIONS, is_model, take_live_objects
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.model import omitted_unless_set
from policyfuzz_services.domain.notices.campaigns import UNCONFIRMED_SETTING
from policyfuzz_services.domain.notices.notice import Notice, parse_codes, unknown_code_message
from policyfuzz_services.domain.robot import QUADRUPED, RobotSpec
from policyfuzz_services.domain.spec import (
    ANY_NAME,
    LIVE_PREFIX,
    NO_POLICY,
    CampaignSettings,
    CampaignSpec,
    EnvironmentSpec,
    PolicySpec,
)
from policyfuzz_services.runtime import quadruped
from policyfuzz_services.runtime.files import bundled_agents, expand_user_path, resolve_in_folder
from policyfuzz_services.runtime.scenes import pack_scene
from policyfuzz_services.runtime.user_code import CodeAccess, anchor_code_name
from policyfuzz_services.runtime.yaml_files import read_yaml

ROLES = ("agent", "validator")
# Keys of a campaign file's `env` that may be given on their own as options.
_ENV_KEYS = set(EnvironmentSpec.model_fields) - {"name"}
# An option also overrides the other way of saying the same thing.
_RIVALS = {"tests": "time", "time": "tests", "env_seed": "vary_env_seed"}


class CampaignFile(CampaignSettings):
    agent: PolicySource | None = None
    """A source, or the keys below. By default the bundled one."""
    validator: PolicySource | None = None
    """Likewise; `none` for no validation."""
    out: str | None = None
    """A new or empty folder; by default in `campaigns/`."""
    unconfirmed: dict[str, str] = omitted_unless_set({})
    """What `init` had to guess, by key. No gate decides until each entry is checked and deleted."""

    @field_validator("unconfirmed", mode="before")
    @classmethod
    def _emptied(cls, entries: Any) -> Any:
        """Deleting the last entry leaves the key without a value."""
        return {} if entries is None else entries


@dataclass(frozen=True)
class Setup:
    stated: CampaignFile
    live: dict[str, Any]
    trust_code: bool
    # The campaign file's.
    folder: Path = Path()
    notices: tuple[Notice, ...] = ()

    @classmethod
    def of(
        cls,
        file: Path | str | None,
        options: Mapping[str, Any],
        trust_code: bool,
        kind: type[CampaignFile] = CampaignFile,
        live_prefix: str = LIVE_PREFIX,
    ) -> "Setup":
        """Options override the file; one that is None is not given.

        Another `live_prefix` keeps the names of its objects apart from a stored campaign's.
        """
        given = {key: value for key, value in options.items() if value is not None}
        live = take_live_objects(given, live_prefix)
        statistics, scene = given.pop("statistics", None), given.pop("scene", None)
        given = _nested(given)
        # Alone first, so that a wrong option is not blamed on the file.
        kind.parse(_merged({"env": ANY_NAME}, _without_parameters(given)), "Invalid option")
        folder, where = (
            expand_user_path(file).parent if file else Path(),
            str(file or "Invalid option"),
        )
        merged = _merged(read_yaml(expand_user_path(file)) if file else {}, given)
        live |= take_live_objects(merged, live_prefix)
        env, notices = _as_mapping(merged.get("env") or {}), tuple[Notice, ...]()
        if isinstance(env, dict) and "name" not in env:
            agent = kind.parse(merged | {"env": ANY_NAME}, where).agent
            agent = agent and agent.anchored(Path() if "agent" in given else folder)
            name, notices = recorded_env(agent, trust_code) if agent else (None, ())
            if name:
                merged["env"] = env | {"name": name}
            elif not file:
                raise SetupError("Name an environment with --env, such as --env mountain-car.")
        if isinstance(env, dict) and env.get("name") == QUADRUPED and "disturbances" not in env:
            merged["env"] = env | {"disturbances": quadruped.DISTURBANCES}
        stated = _anchored(kind.parse(merged, where), given, folder)
        if complaint := unknown_code_message(stated.accept):
            raise SetupError(complaint)
        if statistics or statistics is False:
            if not stated.agent:
                raise SetupError("--statistics belongs to an agent; name that with --agent.")
            stated = stated.replace(agent=stated.agent.with_statistics(statistics, Path()))
        if scene:
            if not stated.env.is_robot:
                raise SetupError(
                    "--scene belongs to a robot; policyfuzz init writes its campaign file."
                )
            robot = (stated.env.robot or RobotSpec()).replace(
                scene=resolve_in_folder(Path(), str(scene))
            )
            stated = stated.replace(env=stated.env.replace(robot=robot))
        return cls(stated, live, trust_code, folder, notices)

    @property
    def states_env_seed(self) -> bool:
        return bool({"env_seed", "vary_env_seed"} & self.stated.model_fields_set)

    @property
    def code(self) -> CodeAccess:
        """Code that users name themselves may run; code inside a model file needs `trust_code`."""
        return code_access(self.live, trusted=True)

    def spec(
        self, upload: Callable[[bytes], str], describe: Describe | None = None
    ) -> CampaignSpec:
        """Converts the policies, and hands their bundles to `upload`.

        `describe` is a simulation service's. Without it, one is started if a policy needs it.
        """
        named = {role: policy for role in ROLES if (policy := getattr(self.stated, role))}
        located = {role: locate(policy.source) for role, policy in named.items()}
        recorded = located.get("agent", LocatedPolicy()).companions
        env = with_recorded(self.stated.env, recorded, self.live)
        if env.robot and env.robot.scene:
            assets = Path(env.robot.assets) if env.robot.assets else None
            stored = upload(pack_scene(Path(env.robot.scene), assets))
            env = env.replace(robot=env.robot.replace(stored_scene=stored))
        # As far as the agent's record sets them, the validator's must too.
        added = sorted(env.arguments.keys() - self.stated.env.arguments.keys())
        policies, filled = {}, list[Notice]()
        with _describing(describe, self.code) as describe:
            if "agent" in named:
                env, filled = with_recorded_robot(env, named["agent"], located["agent"], describe)
            for role, policy in named.items():
                policies[role] = self.policy(policy, env, upload, describe, role, located[role])
            if self.stated.unconfirmed and "agent" not in policies:
                # The guesses travel with the agent, so the bundled one has to be named here.
                policies["agent"] = PolicySpec(policy=describe(env).default_agent or NO_POLICY)
        if agent := policies.get("agent"):
            guesses = [
                UNCONFIRMED_SETTING(key=k, guess=v) for k, v in self.stated.unconfirmed.items()
            ]
            notices = [*self.notices, *filled, *agent.notices, *guesses]
            policies["agent"] = agent.replace(notices=notices)
        if validator := policies.get("validator"):
            notices = list(map(_about_validator, validator.notices))
            own = located["validator"].companions.env_kwargs
            if own is not None and (others := [key for key in added if key not in own]):
                notices.append(ENV_KWARGS_ADDED(keys=others))
            policies["validator"] = validator.replace(notices=notices)
        settings = {name: getattr(self.stated, name) for name in CampaignSettings.model_fields}
        return CampaignSpec.model_validate(settings | policies | {"env": env})

    def policy(
        self,
        policy: PolicySource,
        env: EnvironmentSpec,
        upload: Callable[[bytes], str],
        describe: Describe,
        role: str = "agent",
        located: LocatedPolicy | None = None,
    ) -> PolicySpec:
        """Converts a policy for a settled environment, unless it is bundled, and uploads it."""
        stored, notices = policy.source, []
        if stored != NO_POLICY and (stored not in bundled_agents() or policy.changes_bundle):
            made = self._convert(policy, located or locate(stored), env, describe, role)
            stored, notices = upload(made.bundle.to_bytes()), made.notices
        return PolicySpec(
            policy=stored,
            source=policy.source,
            stochastic=policy.stochastic,
            wrappers=policy.wrappers or [],
            notices=notices,
        )

    def convert(
        self,
        policy: PolicySource,
        env: EnvironmentSpec,
        describe: Describe,
        role: str = "new agent",
    ) -> ConvertedPolicy:
        """Converts a policy for an environment that is settled, such as a stored campaign's."""
        return self._convert(policy, locate(policy.source), env, describe, role)

    def _convert(
        self,
        policy: PolicySource,
        located: LocatedPolicy,
        env: EnvironmentSpec,
        describe: Describe,
        role: str,
    ) -> ConvertedPolicy:
        target = TargetEnvironment(
            env.replace(wrappers=env.wrappers + (policy.wrappers or [])), describe
        )
        if is_model(model := self.live.get(policy.source)):
            return convert_model(policy, model, target)
        made = convert_located(policy, located, self.trust_code, target, [self.folder])
        return replace(made, notices=made.notices + differences(env, located.companions, role))


def code_access(live: dict[str, Any], trusted: bool) -> CodeAccess:
    """A model reaches the workers as a bundle, so only the functions go along."""
    return CodeAccess(trusted, {name: item for name, item in live.items() if not is_model(item)})


def stored_code(trusted: bool, live: dict[str, Any], others: Iterable[str] = ()) -> CodeAccess:
    """What may run for a stored campaign. `others` are the caller's options, for the message."""
    for name in live.keys() - LIVE_OPTIONS:
        raise SetupError(f"There is no option {name!r}; {suggest(name, [*LIVE_OPTIONS, *others])}")
    return code_access(take_live_objects(live), trusted)


@contextmanager
def _describing(describe: Describe | None, code: CodeAccess) -> Iterator[Describe]:
    with ExitStack() as opened:

        @functools.cache
        def own() -> Describe:
            from policyfuzz_services.wiring.embedded import embedded_backends

            return opened.enter_context(embedded_backends(Path(), code, 1)).simulation.describe

        yield describe or (lambda env: own()(env))


def recorded_env(agent: PolicySource, trust_code: bool) -> tuple[str | None, tuple[Notice, ...]]:
    """Returns the id in an RL Zoo record, and the notices about it.

    Its files may be a stranger's, so they import only if trusted.
    """
    recorded = locate(agent.source).companions
    name = recorded.env_id
    if name and ":" in name and not trust_code:
        raise SetupError(
            f"{agent.source} names the environment {name!r}, which imports Python code; pass "
            "--trust-code if you trust it, or name the environment with --env."
        )
    if name and trust_code and len(recorded.packages) == 1 and ":" not in name:
        name = f"{recorded.packages[0]}:{name}"
    return _unless_retired(anchor_code_name(name, Path())) if name else (None, ())


def _unless_retired(env_id: str) -> tuple[str, tuple[Notice, ...]]:
    """Returns the id to use in place of a recorded one, and the notices."""
    from policyfuzz_services.domain.gym_compat import successor_ids

    if not (later := successor_ids(env_id)):
        return env_id, ()
    return later[0], (ENVIRONMENT_RETIRED(trained=env_id, successor=later[0]),)


def _about_validator(notice: Notice) -> Notice:
    """A validator only confirms failures, so no doubt about it blocks a gate."""
    if not notice.is_blocking:
        return notice
    return VALIDATOR_IN_DOUBT(code=notice.code, doubt=notice.message, step=notice.remedy)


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
    if "accept" in given and "accept" in document:
        merged["accept"] = [*parse_codes(document["accept"]), *parse_codes(given["accept"])]
    env = _as_mapping(document.get("env"))
    if isinstance(env, dict) and "env" in given:
        merged["env"] = env | given["env"]
        if isinstance(changes := given["env"].get("inputs"), dict):
            merged["env"] |= _with_changes(
                env | {"disturbances": merged["env"].get("disturbances")}, changes
            )
    return merged


def _without_parameters(given: dict[str, Any]) -> dict[str, Any]:
    """Leaves out ranges such as that of lag.by, which only its disturbance can read."""
    if not isinstance(inputs := given.get("env", {}).get("inputs"), dict):
        return given
    own = {name: change for name, change in inputs.items() if "." not in str(name)}
    return given | {"env": given["env"] | {"inputs": own}}


def _with_changes(env: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A name such as shove.force_x is that of a disturbance's parameter."""
    own = {key: env.get(key) for key in ("inputs", "disturbances")}
    changed = {key: copy.deepcopy(each) for key, each in own.items() if isinstance(each, dict)}
    for name, change in changes.items():
        owner, _, key = str(name).partition(".")
        place = changed.get("disturbances", {}).get(owner)
        if not (key and isinstance(place, dict)):
            place, key = changed.setdefault("inputs", {}), name
        before = place.get(key)
        place[key] = (
            before | change if isinstance(before, dict) and isinstance(change, dict) else change
        )
    return {"inputs": {}} | changed


def _anchored(stated: CampaignFile, given: dict[str, Any], beside_file: Path) -> CampaignFile:
    """Makes paths absolute: an option's from the working directory, the file's from the file."""

    def folder(key: str) -> Path:
        return Path() if key in given or key in given.get("env", {}) else beside_file

    env, crash = stated.env, stated.env.crash
    if crash and crash.function:
        crash = crash.replace(function=anchor_code_name(crash.function, folder("crash")))
    if robot := env.robot:
        terms = [
            term.replace(function=anchor_code_name(term.function, folder("robot")))
            if term.function
            else term
            for term in robot.observation
        ]
        scene, assets = (
            path and resolve_in_folder(folder("robot"), path)
            for path in (robot.scene, robot.assets)
        )
        env = env.replace(robot=robot.replace(scene=scene, assets=assets, observation=terms))
    env = env.replace(
        name=anchor_code_name(env.name, folder("name")),
        crash=crash,
        descriptor=env.descriptor and anchor_code_name(env.descriptor, folder("descriptor")),
        wrappers=[
            w.replace(name=anchor_code_name(w.name, folder("wrappers"))) for w in env.wrappers
        ],
    )
    if out := stated.out:
        out = (
            str(expand_user_path(out).absolute())
            if "out" in given
            else resolve_in_folder(beside_file, out)
        )
    return stated.replace(
        env=env,
        agent=stated.agent and stated.agent.anchored(folder("agent")),
        validator=stated.validator and stated.validator.anchored(folder("validator")),
        out=out,
    )
