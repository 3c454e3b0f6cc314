"""What the reports of a campaign and of a study both say."""

import json
from collections.abc import Sequence

import numpy as np
from threadpoolctl import threadpool_limits

from policyfuzz_services.domain.notices.campaigns import ERRORS_IN_SEARCH, NO_VALIDATOR
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.queries import Overview
from policyfuzz_services.domain.spec import PolicySpec
from policyfuzz_services.metrics.analysis.diversity import diversity
from policyfuzz_services.metrics.analysis.profile import Profile, has_coordinates
from policyfuzz_services.reporting.phrases import counted, number
from policyfuzz_services.reporting.tables import Table


def setup_tables(profiles: Sequence[Profile | Overview]) -> list[Table]:
    """The profiles differ at most in strategy and seed."""
    manifest = profiles[0].manifest
    spec, specs = manifest.spec, [own.manifest.spec for own in profiles]
    settings = {key: value for own in specs for key, value in own.settings.items() if value}
    changed = spec.env.model_dump(mode="json", exclude_defaults=True, exclude={"name"})
    rows = {
        "Environment": f"{spec.env.name} {_compact(changed)}".strip(),
        "Horizon": counted(manifest.environment.horizon, "step"),
        "Agent": _policy(spec.agent),
        "Validator": _policy(spec.validator) if spec.validator else "none",
        "Budget": counted(spec.tests, "test") if spec.tests else f"{spec.time:,g} s",
        "Seeds": ", ".join(map(str, sorted({own.seed for own in specs}))),
        "Environment seed": "varies" if spec.vary_env_seed else str(spec.env_seed),
        "Initial corpus": counted(spec.initial_size, "input"),
        "Batches": f"{counted(spec.batch_size, 'test')}, {spec.lag} in flight",
        "Begun": manifest.created,
        "Versions": ", ".join(f"{key} {value}" for key, value in manifest.versions.items()),
    }
    tables = [Table("setup", "Set-up", ["Setting", "Value"], list(rows.items()))]
    if stated := [(strategy, _compact(own)) for strategy, own in settings.items()]:
        title, columns = "Settings of the strategies", ["Strategy", "Settings"]
        tables.append(Table("settings", title, columns, stated, folded=True))
    return tables


def diversity_note(profiles: Sequence[Profile]) -> str:
    """Says what the cluster counts rest on, and what they would be for no structure at all."""
    sentences = []
    typical = int(np.median([len(own.crashing_inputs) for own in profiles]))
    drawn = profiles[0].random_inputs[:typical]
    if len(drawn) > 2 and has_coordinates(profiles[0].manifest.environment.input_space):
        with threadpool_limits(1):
            chance = diversity(drawn)
        sentences.append(
            f"For scale, {len(drawn):,} random inputs, crashing or not, have an Input Diversity of "
            f"{number(chance.count)} with a silhouette of {number(chance.silhouette)}."
        )
    if any(
        len(own.crashing_inputs) < own.summary.unique_crashes
        or own.clustered_outputs < own.recorded
        for own in profiles
    ):
        sentences.append(
            "Where crashes are many, clusters and plots of inputs rest on a seeded sample; "
            "the option --exact uses them all."
        )
    if any(own.recorded < own.summary.unique_crashes for own in profiles):
        sentences.append(
            "Crashes beyond keep_megabytes were stored without their states, and take no part in "
            "the clustering of states."
        )
    return " ".join(sentences)


def validity_notices(profiles: Sequence[Profile | Overview]) -> list[Notice]:
    notices = []
    if errors := sum(own.summary.errors for own in profiles):
        notices.append(ERRORS_IN_SEARCH(errors=errors))
    if any(own.summary.crashes and not own.manifest.spec.validator for own in profiles):
        notices.append(NO_VALIDATOR())
    return notices


def _policy(policy: PolicySpec) -> str:
    kind = "stochastic, " if policy.stochastic else ""
    return f"{policy.source} ({kind}SHA-256 {policy.policy[:12]})".strip()


def _compact(values: object) -> str:
    return json.dumps(values, ensure_ascii=False) if values else ""
