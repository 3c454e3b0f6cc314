"""A study as a user states it: a file and options, or the folder of one to continue."""

import re
from pathlib import Path
from typing import Annotated, Any, cast

from pydantic import BeforeValidator

from policyfuzz.job_requests import Host, Place, Request
from policyfuzz_services.campaign_file.live_objects import take_live_objects
from policyfuzz_services.campaign_file.setup import CampaignFile, Setup, code_access
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.campaigns import WEAK_COMPARISON
from policyfuzz_services.domain.spec import Resources
from policyfuzz_services.jobs.study.models import BASELINE, DEFAULT_REPEATS, Repeats, StudySpec
from policyfuzz_services.jobs.study.power import power_warning
from policyfuzz_services.metrics.store.studies import StudyDirectory, StudyManifest
from policyfuzz_services.runtime.files import expand_user_path, generate_name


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


def study(
    file: Place | None = None,
    *,
    server: str | None = None,
    trust_code: bool = False,
    has_gate: bool = False,
    **options: Any,
) -> tuple[Request, StudyDirectory]:
    """`file` may also be a study's folder. An option that is None is not given."""
    given = {key: value for key, value in options.items() if value is not None}
    if "strategy" in given:
        if "strategies" in given:
            raise SetupError("Give --strategies or --strategy, not both.")
        given["strategies"] = given.pop("strategy")
    if file and expand_user_path(file).is_dir():
        directory = StudyDirectory(expand_user_path(file))
        return _stored(directory, given, server, trust_code), directory
    setup = Setup.of(file, given, trust_code, StudyFile)
    out = setup.stated.out or Path("campaigns", generate_name(setup.stated.env.name, "study"))
    (directory := StudyDirectory(expand_user_path(out))).refuse_occupied()
    began_with_one_seed = directory.exists and not directory.read().spec.vary_env_seed
    if has_gate and not (setup.states_env_seed or began_with_one_seed):
        # A pass under one environment seed would say nothing of the others.
        setup = Setup.of(file, given | {"env_seed": "vary"}, trust_code, StudyFile)
    return _stated(directory, setup, server), directory


def _stated(directory: StudyDirectory, setup: Setup, server: str | None) -> Request:
    stated = cast(StudyFile, setup.stated)
    strategies = stated.strategies or ([stated.strategy] if stated.strategy else [])

    def build(host: Host) -> StudySpec:
        bundles: list[bytes] = []

        def upload(bundle: bytes) -> str:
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
            # So that the folder leads back to its job, should this process end before that does.
            with directory.held():
                manifest = StudyManifest.parse(dict(directory.settled(work)), "Invalid study")
                for bundle in bundles:
                    directory.policies.put_policy(bundle)
                directory.write(manifest)
        return work

    weak = power_warning(stated.repeats, len({*strategies, BASELINE})) if strategies else ""
    notices = (WEAK_COMPARISON(text=weak),) if weak else ()
    return Request("study", build, setup.code, stated.workers, notices=notices)


def _stored(
    directory: StudyDirectory, given: dict[str, Any], server: str | None, trust_code: bool
) -> Request:
    rest = {key: value for key, value in given.items() if not take_live_objects({key: value})}
    stored, live = directory.read(), take_live_objects(given)
    if fixed := sorted(rest.keys() - _Changes.model_fields.keys()):
        raise SetupError(
            f"{directory.path} fixes {', '.join(fixed)} already; with a study's folder, give only "
            "strategies, repeats, workers or a server."
        )
    changes = _Changes.parse(rest, "Invalid option")
    resources = changes.model_dump(include=set(Resources.model_fields), exclude_none=True)
    work = StudySpec(
        spec=stored.spec.replace(**resources),
        strategies=stored.strategies + (changes.strategies or []),
        repeats=changes.repeats or stored.repeats,
        folder=str(directory.path),
        server=server,
    )
    return Request("study", lambda _: work, code_access(live, trust_code), work.spec.workers)
