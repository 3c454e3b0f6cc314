"""Builds the request of a study: from a file and options, or from the folder of one to continue."""

import hashlib
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from policyfuzz_services.campaign_file.live_objects import take_live_objects
from policyfuzz_services.campaign_file.setup import CampaignFile, Setup, code_access
from policyfuzz_services.domain.errors import ConflictError, SetupError
from policyfuzz_services.domain.notices.campaigns import WEAK_COMPARISON
from policyfuzz_services.domain.spec import BASELINE, Resources
from policyfuzz_services.jobs.request import AnyJob, Host, Request
from policyfuzz_services.jobs.study.models import DEFAULT_REPEATS, Names, Repeats, StudySpec
from policyfuzz_services.jobs.study.report import power_warning
from policyfuzz_services.metrics.store.studies import StudyDirectory, StudyManifest
from policyfuzz_services.reporting.phrases import shell_quote
from policyfuzz_services.runtime.files import expand_user_path


class StudyFile(CampaignFile):
    """A study file, which is a campaign file with two more keys."""

    strategies: Names | None = None
    repeats: Repeats = DEFAULT_REPEATS


class _Changes(Resources):
    """What may be changed in a study that is named by its folder alone."""

    strategies: Names | None = None
    repeats: Repeats | None = None


def study_request(job: AnyJob, arguments: dict[str, Any], server: str | None) -> Request:
    """Returns the request for the study in `file`, which is a study file or a study's folder."""
    file, trust_code = arguments.pop("file", None), arguments.pop("trust_code", False)
    has_gate = bool(arguments.pop("fail_on", None))
    if "strategy" in arguments:
        if "strategies" in arguments:
            raise SetupError("Give --strategies or --strategy, not both.")
        arguments["strategies"] = arguments.pop("strategy")
    if file and expand_user_path(file).is_dir():
        directory = StudyDirectory(expand_user_path(file))
        return _request_from_folder(job, directory, arguments, server, trust_code)
    setup = Setup.of(file, arguments, trust_code, StudyFile)
    directory = StudyDirectory(expand_user_path(setup.stated.out or job.new_folder(setup)))
    directory.refuse_occupied()
    began_with_one_seed = directory.exists and not directory.read().spec.vary_env_seed
    if has_gate and not (setup.states_env_seed or began_with_one_seed):
        # A pass under one environment seed would say nothing of the others.
        setup = Setup.of(file, arguments | {"env_seed": "vary"}, trust_code, StudyFile)
    return _request_from_setup(job, directory, setup, server)


def merge_manifest(directory: StudyDirectory, work: StudySpec) -> StudyManifest:
    """Returns the manifest to store for a study, merged with the one that is in its directory.

    A study that has begun can gain strategies and repeats. Any other change raises ConflictError.
    """
    # Unchecked, since whoever runs the strategies has the better message for a wrong name.
    new = StudyManifest.model_construct(
        id=f"study-{secrets.token_hex(4)}",
        strategies=list(dict.fromkeys([BASELINE, *work.strategies])),
        repeats=work.repeats,
        spec=work.spec.replace(strategy=None),
        server=work.server,
    )
    if not directory.exists:
        return new
    old = directory.read()
    before, after = _conditions(old, old.strategies), _conditions(new, old.strategies)
    differing = [key for key in before if before[key] != after[key]]
    if not directory.has_begun:
        # Under the same id, a job that a server is still running is found again.
        return new if differing else new.replace(id=old.id)
    if differing:
        raise ConflictError(
            f"{directory.path} holds a study that differs in {', '.join(differing)}; "
            "give what its study.json says to continue it, or choose another folder."
        )
    strategies = list(dict.fromkeys(old.strategies + new.strategies))
    return new.replace(id=old.id, strategies=strategies, repeats=max(old.repeats, new.repeats))


def _conditions(manifest: StudyManifest, strategies: list[str]) -> dict[str, Any]:
    """Returns, by name, every setting that decides the results of these strategies' campaigns."""
    spec = manifest.spec
    descriptive = {"source", "notices"}
    conditions = spec.model_dump(exclude={"agent": descriptive, "validator": descriptive})
    for harmless in ("force", "memory_gigabytes", "max_errors", "accept"):
        conditions.pop(harmless, None)
    conditions["settings"] = [spec.settings.get(name, {}) for name in strategies]
    # Under a budget in time, the machine is a part of the comparison.
    machine = {"workers": spec.workers, "server": manifest.server}
    return conditions | (dict.fromkeys(machine) if spec.tests else machine)


def _request_from_setup(
    job: AnyJob, directory: StudyDirectory, setup: Setup, server: str | None
) -> Request:
    """Returns the request for a study that the user has stated in full."""
    stated = cast(StudyFile, setup.stated)
    strategies = stated.strategies or ([stated.strategy] if stated.strategy else [])

    def build(host: Host) -> StudySpec:
        """Uploads the policies, and returns the study's parameters."""
        bundles: list[bytes] = []

        def upload(bundle: bytes) -> str:
            """Uploads a bundle, keeps a copy for the study's folder, and returns its hash."""
            bundles.append(bundle)
            return host.upload(bundle)

        work = StudySpec(
            spec=setup.spec(upload, host.describe),
            strategies=strategies,
            repeats=stated.repeats,
            folder=str(directory.path),
            server=server,
        )
        if server and not directory.has_begun:
            # The folder then leads back to its job, should this process end before the job does.
            with directory.locked():
                manifest = StudyManifest.parse(
                    dict(merge_manifest(directory, work)), "Invalid study"
                )
                for bundle in bundles:
                    directory.policies.put_policy(bundle)
                directory.write(manifest)
        return work

    warning = power_warning(stated.repeats, len({*strategies, BASELINE})) if strategies else ""
    return Request(
        job,
        build,
        setup.code,
        stated.workers,
        notices=(WEAK_COMPARISON(text=warning),) if warning else (),
        how_to_continue=_advice_to_continue(directory, server),
        served_name=_served_name,
    )


def _request_from_folder(
    job: AnyJob,
    directory: StudyDirectory,
    arguments: dict[str, Any],
    server: str | None,
    trust_code: bool,
) -> Request:
    """Returns the request to continue a stored study, perhaps with more strategies or repeats."""
    plain = {key: value for key, value in arguments.items() if not take_live_objects({key: value})}
    stored, live = directory.read(), take_live_objects(arguments)
    if fixed := sorted(plain.keys() - _Changes.model_fields.keys()):
        raise SetupError(
            f"{directory.path} fixes {', '.join(fixed)} already; with a study's folder, give only "
            "strategies, repeats, workers or a server."
        )
    changes = _Changes.parse(plain, "Invalid option")
    resources = changes.model_dump(include=set(Resources.model_fields), exclude_none=True)
    work = StudySpec(
        spec=stored.spec.replace(**resources),
        strategies=stored.strategies + (changes.strategies or []),
        repeats=changes.repeats or stored.repeats,
        folder=str(directory.path),
        server=server,
    )
    return Request(
        job,
        lambda _: work,
        code_access(live, trust_code),
        work.spec.workers,
        how_to_continue=_advice_to_continue(directory, server),
        served_name=_served_name,
    )


def _advice_to_continue(directory: StudyDirectory, server: str | None) -> Callable[[], str]:
    """Returns a function that words the command which continues the study, once it is stored."""

    def advice() -> str:
        """Returns "To continue: COMMAND", or an empty text while there is nothing to continue."""
        if not (directory.exists if server else directory.has_begun):
            return ""
        command = f"policyfuzz study {shell_quote(directory.path)}"
        if server:
            command += f" --server {shell_quote(server)}"
        if ".py:" in directory.read().spec.model_dump_json():
            command += " --trust-code"
        return f"To continue: {command}"

    return advice


def _served_name(work: StudySpec) -> str:
    """Returns an id for the study's job, which stays the same until its results have come back."""
    directory = StudyDirectory(Path(work.folder or ""))
    # Always as format 1, so that a job is found again after an upgrade.
    manifest = merge_manifest(directory, work).replace(format=1)
    summaries = (slot.summary() for slot in directory.slots())
    tests_done = [summary and summary.tests for summary in summaries]
    # The folder's name counts, since a job's files bear the name that the folder had.
    state = f"{manifest.model_dump_json()}{tests_done}{directory.path.resolve().name!a}"
    return f"{manifest.id}-{hashlib.sha256(state.encode()).hexdigest()[:8]}"
