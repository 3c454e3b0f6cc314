"""A study as a user states it, and whether that fits the study already in its folder."""

import hashlib
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, cast

from pydantic import BeforeValidator

from policyfuzz.setups import CampaignFile, Setup, code_access, take_live_objects
from policyfuzz_services.campaign.service import new_name
from policyfuzz_services.domain.errors import ConflictError, SetupError
from policyfuzz_services.domain.spec import NO_POLICY, Resources
from policyfuzz_services.metrics.store.studies import (
    BASELINE,
    Repeats,
    StudyDirectory,
    StudyManifest,
)
from policyfuzz_services.runtime.bundled import bundled_agents
from policyfuzz_services.runtime.code import CodeAccess
from policyfuzz_services.runtime.files import user_path

DEFAULT_REPEATS = 10


def _names(value: Any) -> Any:
    parts = [value] if isinstance(value, str) else value
    if not isinstance(parts, list | tuple) or not all(isinstance(part, str) for part in parts):
        raise ValueError(f"should be names such as mdpfuzz,qdfuzz, not {value!r:.60}")
    return [name for part in parts for name in re.findall(r"[^\s,;\[\]]+", part)]


Names = Annotated[list[str], BeforeValidator(_names)]


class StudyFile(CampaignFile):
    strategies: Names | None = None
    repeats: Repeats = DEFAULT_REPEATS


class _Changes(Resources):
    """What may be said about a study that is named by its folder alone."""

    strategies: Names | None = None
    repeats: Repeats | None = None


@dataclass(frozen=True)
class Plan:
    directory: StudyDirectory
    manifest: StudyManifest
    bundles: list[bytes]
    code: CodeAccess

    @classmethod
    def of(
        cls,
        source: Path | str | None,
        options: Mapping[str, Any],
        server: str | None,
        trust_code: bool,
    ) -> "Plan":
        """`source` is a study file or a study's folder. An option that is None is not given."""
        given = {key: value for key, value in options.items() if value is not None}
        if "strategy" in given:
            if "strategies" in given:
                raise SetupError("Give --strategies or --strategy, not both.")
            given["strategies"] = given.pop("strategy")
        if source and user_path(source).is_dir():
            plan = _stored(StudyDirectory(user_path(source)), given, server, trust_code)
        else:
            plan = _stated(Setup.of(source, given, trust_code, StudyFile), server)
        if server and plan.code.live:
            raise SetupError("A server runs no Python objects of its clients; run this embedded.")
        return plan

    def settled(self) -> StudyManifest:
        """The manifest to store. A study that has begun can grow, but it cannot change."""
        if not self.directory.exists:
            return self.manifest
        old, new = self.directory.read(), self.manifest
        before, now = _conditions(old, old.strategies), _conditions(new, old.strategies)
        differing = [key for key in before if before[key] != now[key]]
        if not self.directory.has_begun:
            # Under the same id, a campaign that a server is still running is found again.
            return new if differing else new.replace(id=old.id)
        if differing:
            raise ConflictError(
                f"{self.directory.path} holds a study that differs in {', '.join(differing)}; "
                "give what its study.json says to continue it, or choose another folder."
            )
        strategies = list(dict.fromkeys(old.strategies + new.strategies))
        return new.replace(id=old.id, strategies=strategies, repeats=max(old.repeats, new.repeats))


def _stated(setup: Setup, server: str | None) -> Plan:
    stated = cast(StudyFile, setup.stated)
    named = stated.strategies or ([stated.strategy] if stated.strategy else [])
    if not set(named) - {BASELINE}:
        raise SetupError(
            f"Name the strategies to compare with {BASELINE}, such as --strategies mdpfuzz,qdfuzz."
        )
    out = stated.out or Path("campaigns", new_name(stated.env.name, "study"))
    directory = StudyDirectory(user_path(out))
    directory.refuse_occupied()
    bundles: list[bytes] = []

    def keep(bundle: bytes) -> str:
        bundles.append(bundle)
        return hashlib.sha256(bundle).hexdigest()

    # Unchecked, since whoever runs the strategies has the better message for a wrong name.
    manifest = StudyManifest.model_construct(
        id=f"study-{secrets.token_hex(4)}",
        strategies=list(dict.fromkeys([BASELINE, *named])),
        repeats=stated.repeats,
        spec=setup.spec(keep).replace(strategy=None),
        server=server,
    )
    return Plan(directory, manifest, bundles, setup.code)


def _stored(
    directory: StudyDirectory, given: dict[str, Any], server: str | None, trust_code: bool
) -> Plan:
    rest = {key: value for key, value in given.items() if not take_live_objects({key: value})}
    stored, live = directory.read(), take_live_objects(given)
    if fixed := sorted(rest.keys() - _Changes.model_fields.keys()):
        raise SetupError(
            f"{directory.path} fixes {', '.join(fixed)} already; with a study's folder, give only "
            "strategies, repeats, workers or a server."
        )
    changes = _Changes.parse(rest, "Invalid option")
    resources = changes.model_dump(include=set(Resources.model_fields), exclude_none=True)
    manifest = stored.replace(
        strategies=list(dict.fromkeys(stored.strategies + (changes.strategies or []))),
        repeats=changes.repeats or stored.repeats,
        spec=stored.spec.replace(**resources),
        server=server,
    )
    names = [policy.policy for policy in (stored.spec.agent, stored.spec.validator) if policy]
    converted = [name for name in names if name != NO_POLICY and name not in bundled_agents()]
    bundles = [directory.policies.get_policy(name) for name in converted]
    return Plan(directory, manifest, bundles, code_access(live, trust_code))


def _conditions(manifest: StudyManifest, strategies: list[str]) -> dict[str, Any]:
    """All that decides the results of these strategies' campaigns."""
    spec = manifest.spec
    for_people = {"source", "cautions"}
    conditions = spec.model_dump(exclude={"agent": for_people, "validator": for_people})
    conditions["settings"] = [spec.settings.get(name, {}) for name in strategies]
    for harmless in ("force", "memory_gigabytes", "max_errors"):
        del conditions[harmless]
    # Under a budget in time, the machine is a part of the comparison.
    machine = {"workers": spec.workers, "server": manifest.server}
    return conditions | (dict.fromkeys(machine) if spec.tests else machine)
