"""A campaign as a user states it, and its conversion into the spec that the services run."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import field_validator

from policyfuzz_services.agent import notices as policy_notices
from policyfuzz_services.agent.conversion import convert as conversion
from policyfuzz_services.agent.conversion.convert import ConvertedPolicy, LocatedPolicy
from policyfuzz_services.agent.conversion.policy_source import PolicySource, anchor_wrappers
from policyfuzz_services.agent.conversion.rl_zoo import apply_recorded_env_kwargs, check_env_kwargs
from policyfuzz_services.agent.conversion.target_environment import Describe, TargetEnvironment
from policyfuzz_services.campaign_file import live_objects, merging
from policyfuzz_services.campaign_file.live_objects import take_live_objects
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.model import is_off, omitted_unless_set
from policyfuzz_services.domain.notices.campaigns import UNCONFIRMED_SETTING
from policyfuzz_services.domain.notices.notice import (
    Notice,
    NoticeKind,
    unknown_code_message,
)
from policyfuzz_services.domain.spec import (
    ANY_NAME,
    LIVE_PREFIX,
    NO_POLICY,
    CampaignSettings,
    CampaignSpec,
    EnvironmentSpec,
    PolicySpec,
)
from policyfuzz_services.robot import files as robot_files
from policyfuzz_services.robot.quadruped import DISTURBANCES
from policyfuzz_services.robot.scripts.environment.keys import resolve_script_paths
from policyfuzz_services.robot.scripts.spec import SCRIPT
from policyfuzz_services.robot.spec import QUADRUPED, RobotSpec
from policyfuzz_services.robot.suite.resolution import with_resolved_suite
from policyfuzz_services.runtime.files import bundled_agents, expand_user_path, resolve_in_folder
from policyfuzz_services.runtime.user_code import CodeAccess, anchor_code_name
from policyfuzz_services.runtime.yaml_files import read_yaml

ROLES = ("agent", "validator")


class CampaignFile(CampaignSettings):
    """The keys of a campaign file: the campaign's settings, its policies and its folder."""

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
    def _allow_no_entries(cls, entries: Any) -> Any:
        """Reads `unconfirmed:` without a value, as left by deleting all entries, as empty."""
        return {} if entries is None else entries


@dataclass(frozen=True)
class Setup:
    """A user's campaign file and options, merged and checked, before any policy is converted."""

    stated: CampaignFile
    """The merged keys, with absolute paths and with names in place of live objects."""
    live: dict[str, Any]
    """The live objects by those names."""
    trust_code: bool
    """Whether code inside a model file may run."""
    folder: Path = Path()
    """The folder of the campaign file."""
    notices: tuple[Notice, ...] = ()
    """The notices about an environment that was taken from the agent's RL Zoo record."""

    @classmethod
    def of(
        cls,
        file: Path | str | None,
        options: Mapping[str, Any],
        trust_code: bool,
        kind: type[CampaignFile] = CampaignFile,
        live_prefix: str = LIVE_PREFIX,
    ) -> "Setup":
        """Reads a campaign file, if any, and overrides its keys with the options that are set.

        `kind` is the model of the file. Another `live_prefix` keeps the names of the live objects
        apart from those of a stored campaign.
        """
        given = {key: value for key, value in options.items() if value is not None}
        live = take_live_objects(given, live_prefix)
        statistics, scene = given.pop("statistics", None), given.pop("scene", None)
        given = merging.nest_env_options(given)
        # The options are checked alone first, so that a wrong one is not blamed on the file.
        options_alone = merging.apply_options(
            {"env": ANY_NAME}, merging.drop_disturbance_ranges(given)
        )
        kind.parse(options_alone, "Invalid option")
        folder = expand_user_path(file).parent if file else Path()
        where = str(file or "Invalid option")
        document = merging.nest_suite(read_yaml(expand_user_path(file)), where) if file else {}
        merged = merging.apply_options(document, given)
        live |= take_live_objects(merged, live_prefix)
        env, notices = merging.env_as_mapping(merged.get("env") or {}), tuple[Notice, ...]()
        if isinstance(env, dict) and "name" not in env:
            agent = kind.parse(merged | {"env": ANY_NAME}, where).agent
            name = None
            if agent:
                agent = agent.resolve_paths(Path() if "agent" in given else folder)
                name, notices = recorded_env_id(agent, trust_code)
            if name:
                merged["env"] = env | {"name": name}
            elif not file:
                raise SetupError("Name an environment with --env, such as --env mountain-car.")
        is_quadruped = isinstance(env, dict) and env.get("name") == QUADRUPED
        if is_quadruped and "disturbances" not in env and is_off(env.get("suite")):
            merged["env"] = env | {"disturbances": DISTURBANCES}
        stated = _resolve_paths(kind.parse(merged, where), given, folder)
        if stated.env.suite and stated.env.suite.is_resolved:
            raise SetupError(
                f"{where}: only a campaign records 'env.suite.entries'; write suite: "
                f"{stated.env.suite.label}, with any changes under env.disturbances."
            )
        if stated.env.name == SCRIPT and not stated.agent:
            stated = stated.replace(agent=PolicySource(source=SCRIPT))
        if complaint := unknown_code_message(stated.accept):
            raise SetupError(complaint)
        stated = _apply_statistics_and_scene(stated, statistics, scene)
        return cls(stated, live, trust_code, folder, notices)

    @property
    def states_env_seed(self) -> bool:
        """Whether the user has fixed the environment seed or asked for it to vary."""
        return bool({"env_seed", "vary_env_seed"} & self.stated.model_fields_set)

    @property
    def code(self) -> CodeAccess:
        """The permission to run the code that the user has named, with the live functions.

        Code inside a model file needs `trust_code` instead.
        """
        return code_access(self.live, trusted=True)

    def spec(self, upload: Callable[[bytes], str], describe: Describe) -> CampaignSpec:
        """Converts and uploads the policies and any robot's scene, and returns the campaign's spec.

        `upload` stores a file and returns its hash. `describe` returns an environment's spaces
        and other facts.
        """
        if (script := self.stated.env.script) and not self.trust_code:
            raise SetupError(f"{script.file} is Python code; if you trust it, pass --trust-code.")
        sources = {role: policy for role in ROLES if (policy := getattr(self.stated, role))}
        located = {role: conversion.locate_policy(sources[role].source) for role in sources}
        agent_files = located.get("agent", LocatedPolicy())
        env = apply_recorded_env_kwargs(self.stated.env, agent_files.zoo_record, self.live)
        if env.robot and not env.script:
            env = env.replace(robot=robot_files.store_scene(env.robot, upload))
        robot_notices = list[Notice]()
        if source := sources.get("agent"):
            env, robot_notices = conversion.apply_robot_metadata(env, source, agent_files, describe)
        # Without a file, a script follows the motion in its own actor, whichever agent acts.
        if env.robot and (not env.script or (env.robot.motion and env.robot.motion.file)):
            # Only now, since the agent's metadata may be what says that it follows a motion.
            env = env.replace(robot=robot_files.store_motion(env.robot, agent_files.path, upload))
        policies = {
            role: self.policy(policy, env, upload, describe, role, located[role])
            for role, policy in sources.items()
        }
        if self.stated.unconfirmed and "agent" not in policies:
            # The guesses travel with the agent, so the bundled one has to be named here.
            policies["agent"] = PolicySpec(policy=describe(env).default_agent or NO_POLICY)
        if agent := policies.get("agent"):
            notices = [*self.notices, *robot_notices, *agent.notices]
            for key, guess in self.stated.unconfirmed.items():
                notices.append(UNCONFIRMED_SETTING(key=key, guess=guess))
            policies["agent"] = agent.replace(notices=notices)
        if validator := policies.get("validator"):
            notices = list(map(_soften_for_validator, validator.notices))
            # The validator runs with the arguments that were recorded for the agent.
            added = env.arguments.keys() - self.stated.env.arguments.keys()
            trained_with = located["validator"].zoo_record.env_kwargs
            if trained_with is not None and (unknown := sorted(added - trained_with.keys())):
                notices.append(policy_notices.ENV_KWARGS_ADDED(keys=unknown))
            policies["validator"] = validator.replace(notices=notices)
        settings = {name: getattr(self.stated, name) for name in CampaignSettings.model_fields}
        spec = CampaignSpec.model_validate(settings | policies | {"env": env})
        return with_resolved_suite(spec, describe)

    def policy(
        self,
        policy: PolicySource,
        env: EnvironmentSpec,
        upload: Callable[[bytes], str],
        describe: Describe,
        role: str = "agent",
        located: LocatedPolicy | None = None,
    ) -> PolicySpec:
        """Converts and uploads a policy for a finished environment spec, and returns its spec.

        An unchanged bundled agent is only named.
        """
        stored, notices = policy.source, []
        if stored != NO_POLICY and (stored not in bundled_agents() or policy.changes_bundle):
            converted = self.convert(policy, env, describe, role, located)
            stored, notices = upload(converted.bundle.to_bytes()), converted.notices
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
        located: LocatedPolicy | None = None,
    ) -> ConvertedPolicy:
        """Converts a policy for a finished environment spec, with notices about how it fits.

        `role` names the policy in notices. `located` saves locating it again.
        """
        wrapped = env.replace(wrappers=env.wrappers + (policy.wrappers or []))
        target = TargetEnvironment(wrapped, describe)
        if live_objects.is_sb3_model(model := self.live.get(policy.source)):
            return conversion.convert_live_model(policy, model, target)
        located = located or conversion.locate_policy(policy.source)
        converted = conversion.convert_located(
            policy, located, self.trust_code, target, [self.folder]
        )
        notices = _stored_conversion_doubts(located.path) if located.path else []
        notices += converted.notices + check_env_kwargs(env, located.zoo_record, role)
        return replace(converted, notices=notices)


def code_access(live: dict[str, Any], trusted: bool) -> CodeAccess:
    """Returns the permission to run code, with the live functions that go to the workers.

    Live models are left out, since they reach the workers as bundles.
    """
    functions = {name: item for name, item in live.items() if not live_objects.is_sb3_model(item)}
    return CodeAccess(trusted, functions)


def stored_code(trusted: bool, live: dict[str, Any], others: Iterable[str] = ()) -> CodeAccess:
    """Returns the permission to run a stored campaign's code, with its live objects passed again.

    A key of `live` that is not in `LIVE_OPTIONS` is refused. `others` are the caller's remaining
    options, which the message may suggest.
    """
    if unknown := live.keys() - live_objects.LIVE_OPTIONS:
        name = min(unknown)
        options = [*live_objects.LIVE_OPTIONS, *others]
        raise SetupError(f"There is no option {name!r}; {suggest(name, options)}")
    return code_access(take_live_objects(live), trusted)


def recorded_env_id(agent: PolicySource, trust_code: bool) -> tuple[str | None, tuple[Notice, ...]]:
    """Returns the environment id in an agent's RL Zoo record, or None, and the notices about it.

    A retired id is replaced by its successor. The record may be a stranger's, so an id that imports
    a module needs `trust_code`.
    """
    recorded = conversion.locate_policy(agent.source).zoo_record
    if not (name := recorded.env_id):
        return None, ()
    if ":" in name and not trust_code:
        raise SetupError(
            f"{agent.source} names the environment {name!r}, which imports Python code; pass "
            "--trust-code if you trust it, or name the environment with --env."
        )
    if trust_code and len(recorded.packages) == 1 and ":" not in name:
        name = f"{recorded.packages[0]}:{name}"
    from policyfuzz_services.domain.gym_compat import successor_ids

    if later := successor_ids(name := anchor_code_name(name, Path())):
        return later[0], (policy_notices.ENVIRONMENT_RETIRED(trained=name, successor=later[0]),)
    return name, ()


def _stored_conversion_doubts(bundle: Path) -> list[Notice]:
    """Returns the blocking notices of a bundle's first conversion, if it lies in a campaign."""
    folder = bundle.absolute().parent
    is_stored_bundle = bundle.suffix == ".safetensors" and folder.name == "policies"
    if not (is_stored_bundle and (folder.parent / "manifest.json").is_file()):
        return []
    # Imported late, since the store's libraries would slow down the start of every command.
    from policyfuzz_services.metrics.store.directory import CampaignDirectory

    codes = {kind.code for kind in vars(policy_notices).values() if isinstance(kind, NoticeKind)}
    policies = CampaignDirectory(folder.parent).manifest.spec.policies
    notices = [notice for spec in policies if spec.policy == bundle.stem for notice in spec.notices]
    return [notice for notice in notices if notice.can_block and notice.code in codes]


def _soften_for_validator(notice: Notice) -> Notice:
    """Turns a blocking notice about the validator into a caution, and returns any other as it is.

    A validator only confirms failures, so no doubt about it blocks a gate.
    """
    if not notice.is_blocking:
        return notice
    facts = {"code": notice.code, "doubt": notice.message, "step": notice.remedy}
    return policy_notices.VALIDATOR_IN_DOUBT(**facts)


def _apply_statistics_and_scene(stated: CampaignFile, statistics: Any, scene: Any) -> CampaignFile:
    """Returns the keys with --statistics set on the agent, and --scene on the robot."""
    if statistics or statistics is False:
        if not stated.agent:
            raise SetupError("--statistics belongs to an agent; name that with --agent.")
        stated = stated.replace(agent=stated.agent.with_statistics(statistics, Path()))
    if scene:
        if not stated.env.is_robot:
            raise SetupError(
                "--scene belongs to a robot; policyfuzz init writes its campaign file."
            )
        robot = stated.env.robot or RobotSpec()
        robot = robot.replace(scene=resolve_in_folder(Path(), str(scene)))
        stated = stated.replace(env=stated.env.replace(robot=robot))
    return stated


def _resolve_paths(stated: CampaignFile, given: dict[str, Any], beside_file: Path) -> CampaignFile:
    """Returns the keys with all paths made absolute.

    A path in an option starts at the working directory, and one in the file at the file's folder.
    """

    def folder(key: str) -> Path:
        """Returns the folder at which the paths under `key` start."""
        return Path() if key in given or key in given.get("env", {}) else beside_file

    env, crash = stated.env, stated.env.crash
    if crash and crash.function:
        crash = crash.replace(function=anchor_code_name(crash.function, folder("crash")))
    if env.robot:
        env = env.replace(robot=robot_files.resolve_paths(env.robot, folder("robot")))
    if env.script:
        env = env.replace(script=resolve_script_paths(env.script, folder("script")))
    env = env.replace(
        name=anchor_code_name(env.name, folder("name")),
        crash=crash,
        descriptor=env.descriptor and anchor_code_name(env.descriptor, folder("descriptor")),
        wrappers=anchor_wrappers(env.wrappers, folder("wrappers")),
    )
    if (out := stated.out) and "out" in given:
        out = str(expand_user_path(out).absolute())
    elif out:
        out = resolve_in_folder(beside_file, out)
    agent = stated.agent and stated.agent.resolve_paths(folder("agent"))
    validator = stated.validator and stated.validator.resolve_paths(folder("validator"))
    return stated.replace(env=env, agent=agent, validator=validator, out=out)
