"""The preflight, which tries a set-up on a few cases before a campaign is spent on it."""

from collections.abc import Callable, Iterator

from policyfuzz_services.campaign.baselines import FEW_CASES, Baselines
from policyfuzz_services.campaign.cautions import SetupCautions, count_evidence
from policyfuzz_services.campaign.episode_checks import (
    EffectCheck,
    Repeatability,
    check_repeatability,
    seems_repeatable,
)
from policyfuzz_services.domain.errors import EpisodeError, SetupError
from policyfuzz_services.domain.notices.campaigns import ALWAYS_FAILS
from policyfuzz_services.domain.notices.notice import deduplicate_notices
from policyfuzz_services.domain.records import Outcome
from policyfuzz_services.domain.services import ignore_progress
from policyfuzz_services.domain.summary import Finding, Manifest
from policyfuzz_services.robot.preflight.checks import (
    check_adapter,
    describe_term_sizes,
)
from policyfuzz_services.robot.suite.record import suite_findings
from policyfuzz_services.rollout.random_cases import draw_sample_block
from policyfuzz_services.rollout.runner import Runner, same_episodes

_BRIEF_REPEATS, _THOROUGH_REPEATS = 128, 512
_MIN_AGREEMENT = 0.75
# How the names begin of the findings that a weak agent fails in a sound set-up.
_WEAK_AGENT_FINDINGS = ("agent baseline", "requirement ")


def run_preflight(manifest: Manifest, runner: Runner, has_gate: bool = False) -> Manifest:
    """Runs the brief preflight, and raises `SetupError` for a set-up that is implausible.

    What cannot run at all is refused even if the spec forces it. Work that `has_gate` goes on with
    an agent that nearly always fails, since that deserves a verdict.

    Returns the manifest to run, whose episodes run one at a time if they have to.
    """
    preflight, notices = _Preflight(manifest, runner, thorough=False), []
    preflight.raise_unless_runnable()
    if not manifest.spec.force:
        for finding in preflight.check_behaviour():
            if has_gate and not finding.passed and finding.name.startswith(_WEAK_AGENT_FINDINGS):
                notices.append(ALWAYS_FAILS(finding=finding.detail))
                continue
            if not finding.passed:
                raise SetupError(f"{finding.detail} To run anyway, pass --force.")
            # The others are stored with the agent, since no later episode could find them again.
            if finding not in preflight.provisional:
                notices += finding.notices
    elif manifest.environment.repeatable:
        preflight.check_repeats()
    spec = preflight.manifest.spec
    agent = spec.agent.replace(notices=deduplicate_notices([*spec.agent.notices, *notices]))
    return preflight.manifest.replace(spec=spec.replace(agent=agent))


def run_full_preflight(
    manifest: Manifest, runner: Runner, progress: Callable[[str], None] = ignore_progress
) -> list[Finding]:
    """Runs the thorough preflight of `policyfuzz check`, and returns all its findings.

    `progress` is told the name of each check as it begins.
    """
    env, is_external = manifest.spec.env, manifest.environment.external
    findings = []
    if is_external:
        progress("simulator")
        findings = runner.simulation.examine(env)
    if not all(finding.passed for finding in findings):
        return findings
    preflight = _Preflight(manifest, runner, thorough=True, progress=progress)
    findings += [*suite_findings(manifest), *preflight.check_spaces()]
    if all(finding.passed for finding in findings):
        findings += preflight.check_behaviour()
    return findings + runner.simulation.examine(env, afterwards=True)


def check_runnable(manifest: Manifest, runner: Runner) -> None:
    """Raises an error if the agent or the validator cannot run in the environment at all."""
    _Preflight(manifest, runner, thorough=False).raise_unless_runnable()


def isolate_episodes_if_needed(manifest: Manifest, runner: Runner) -> Manifest:
    """Returns the manifest, set to run episodes one at a time if they share state."""
    preflight = _Preflight(manifest, runner, thorough=False)
    preflight.check_repeats()
    return preflight.manifest


class _Preflight:
    """The checks of one preflight, which share its random cases and their results."""

    def __init__(
        self,
        manifest: Manifest,
        runner: Runner,
        thorough: bool,
        progress: Callable[[str], None] = ignore_progress,
    ) -> None:
        self.manifest, self._info, self._runner = manifest, manifest.environment, runner
        self._thorough, self._progress = thorough, progress
        self._baselines = Baselines(manifest, runner, thorough)
        self._cases = self._baselines.cases
        self.provisional: list[Finding] = []
        """The findings that a campaign or a measurement settles from its own episodes."""

    def check_spaces(self) -> Iterator[Finding]:
        """Runs each policy on a few cases, and yields whether it fits the environment's spaces."""
        terms = describe_term_sizes(self.manifest)
        for role, policy in self._baselines.policies.items():
            self._progress(name := f"{role} spaces")
            try:
                spaces = self._runner.simulation.describe(
                    self.manifest.spec.env.with_wrappers_of(policy)
                ).spaces
                results = self._baselines.results(role, FEW_CASES)
            except SetupError as error:
                detail = f"The {role} cannot run in {self.manifest.spec.env.name!r}. {error}{terms}"
                yield Finding(name=name, passed=False, detail=detail)
                continue
            if not all(results.errors):
                yield Finding(name=name, passed=True, detail=f"The {role} takes {spaces}.{terms}")
                continue
            errors = self._baselines.error_finding(role, self._cases, results)
            if self._thorough and self._info.external:
                # As one item among the simulator's, which an exception would hide.
                yield errors
            elif blamed := self._blame_adapter():
                yield from blamed
            else:
                raise EpisodeError(f"With the {role}, {errors.detail}")

    def raise_unless_runnable(self) -> None:
        """Raises `SetupError` if a policy does not fit the environment's spaces."""
        for finding in self.check_spaces():
            if not finding.passed:
                raise SetupError(finding.detail)

    def check_behaviour(self) -> Iterator[Finding]:
        """Yields the findings about repeatability, effects, declarations and failure rates."""
        for finding in check_adapter(self.manifest, self._runner, self._progress):
            yield finding
            # Everything else would only repeat that the robot fails.
            if not finding.passed:
                return
        if self._info.repeatable:
            yield (repeats := self.check_repeats())
            # Where episodes differ anyway, every coordinate would seem to have an effect.
            if repeats.passed:
                self._progress("effects of inputs and disturbances")
                yield from EffectCheck(self.manifest, self._runner, self._cases).findings()
        elif self._thorough:
            yield self._check_agreement()
        self.provisional = self._check_declarations()
        yield from self.provisional
        if self._info.requirements:
            self._progress("requirements")
            yield from self._baselines.requirement_findings()
        for role in self._baselines.policies:
            self._progress(f"{role} baseline")
            yield from self._baselines.findings(role)

    def check_repeats(self) -> Finding:
        """Returns whether the same case gives the same episode.

        If episodes repeat only when they run one at a time, `manifest` is changed so that they do.
        """
        spec, name = self.manifest.spec, "repeatability"
        self._progress(name)
        repeats = self._test_repeatability()
        if repeats.unrepeatable:
            detail = (
                f"The case {self._info.show_case(repeats.unrepeatable, 0)} gave two different "
                "episodes, even alone, so crashes would not replay; take all randomness from the "
                "seed of reset(), that of global generators too, keep no state between episodes, "
                "and have a policy in Python act deterministically."
            )
            return Finding(name=name, passed=False, detail=detail)
        detail = "The same case gives the same episode."
        if repeats.shares_state:
            detail = (
                "Episodes in one process share state, such as a global generator or a simulator, "
                "so they run one at a time; then the same case gives the same episode."
            )
            alone = spec.replace(env=spec.env.replace(one_at_a_time=True))
            self.manifest = self.manifest.replace(spec=alone)
            self._baselines.isolate_episodes()
        return Finding(name=name, passed=True, detail=detail)

    def _blame_adapter(self) -> list[Finding]:
        """Returns the finding that a mistake in a robot's adapter explains its errors, if so."""
        findings = check_adapter(self.manifest, self._runner, self._progress)
        return [f for f in findings if not f.passed and f.notice and f.notice.is_blocking]

    def _test_repeatability(self) -> Repeatability:
        """Runs cases together and alone: many, unless episodes are known to be independent."""
        spec, count = self.manifest.spec, _THOROUGH_REPEATS if self._thorough else _BRIEF_REPEATS
        is_independent = self._info.default_agent or self._info.independent_episodes
        if is_independent and not spec.imports_code:
            # That leaves little more than the policy's rounding to test.
            count, first = FEW_CASES, self._baselines.results("agent", FEW_CASES)
            if seems_repeatable(self._runner, spec.env, spec.agent, self._cases[:count], first):
                return Repeatability()
        cases = draw_sample_block(self._runner.simulation, spec, count)
        return check_repeatability(self._runner, spec.env, spec.agent, cases)

    def _check_declarations(self) -> list[Finding]:
        """Returns the findings about the crash rule, the horizon and the other declarations."""
        self._progress("random cases")
        cautions = SetupCautions(self.manifest, self._runner.simulation)
        sample = self._baselines.results("agent", self._baselines.sample_size)
        findings = cautions.findings(count_evidence(sample))
        known = cautions.findings({})
        has_new_caution = any(finding.caution and finding not in known for finding in findings)
        if not all(finding.passed for finding in findings) or (self._thorough and has_new_caution):
            findings = cautions.findings(count_evidence(self._baselines.results("agent")))
        return findings

    def _check_agreement(self) -> Finding:
        """Returns whether enough cases end alike twice, in a simulator that is not repeatable."""
        self._progress(name := "replay agreement")
        spec, first = self.manifest.spec, self._baselines.results("agent", FEW_CASES)
        again = self._runner.run(spec.env, spec.agent, self._cases[: len(first)])
        alike = int(((first.outcomes == again.outcomes) & (again.outcomes != Outcome.ERROR)).sum())
        detail = (
            f"{alike} of {len(first)} cases ended alike when run again, and "
            f"{same_episodes(first, again).sum()} gave the very same episode"
        )
        passed = alike >= _MIN_AGREEMENT * len(first)
        advice = "." if passed else ", so few crashes would recur; see the environment's docs."
        return Finding(name=name, passed=passed, detail=detail + advice)
