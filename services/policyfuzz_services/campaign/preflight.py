"""The preflight, which tries a set-up on a few cases before a campaign is spent on it."""

from collections.abc import Callable, Iterator

import numpy as np

from policyfuzz_services.campaign.cautions import SetupCautions, count_evidence
from policyfuzz_services.campaign.episode_checks import (
    EffectCheck,
    Repeatability,
    at_strongest,
    check_repeatability,
    seems_repeatable,
)
from policyfuzz_services.domain.errors import EpisodeError, SetupError
from policyfuzz_services.domain.failures import UNBOUNDED, failure_masks, margin_name
from policyfuzz_services.domain.notices.campaigns import ALWAYS_FAILS, RANGES_TOO_HARSH
from policyfuzz_services.domain.notices.environments import BROKEN_UNDISTURBED
from policyfuzz_services.domain.notices.notice import deduplicate_notices, notice_texts
from policyfuzz_services.domain.records import Cases, Outcome, Results
from policyfuzz_services.domain.services import ignore_progress
from policyfuzz_services.domain.summary import Finding, Manifest
from policyfuzz_services.robot.preflight.checks import (
    check_adapter,
    describe_failing,
    describe_term_sizes,
)
from policyfuzz_services.rollout.random_cases import draw_sample_block
from policyfuzz_services.rollout.runner import Runner, same_episodes

_FEW_CASES, _BRIEF_CASES, _THOROUGH_CASES = 4, 40, 200
# Costly episodes get a smaller sample, which grows only if it leaves a doubt.
_SAMPLE_SECONDS, _SMALLEST_SAMPLE, _DOUBTFUL_RATE = 3.0, 12, 0.6
_BRIEF_REPEATS, _THOROUGH_REPEATS = 128, 512
_IMPLAUSIBLE_RATE = 0.9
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
    findings += preflight.check_spaces()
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
        """Draws the random cases that the checks share: more if `thorough`, fewer if slow."""
        self.manifest = manifest
        spec = manifest.spec
        self._info = manifest.environment
        self._runner = runner
        self._thorough, self._progress = thorough, progress
        # As many as take about ten seconds, for an environment as slow as a driving simulator too.
        affordable = max(_FEW_CASES, int(10 * self._info.nominal_rate))
        count = min(_THOROUGH_CASES if thorough else _BRIEF_CASES, affordable)
        self._cases = draw_sample_block(runner.simulation, spec, count)
        self._sample_size = count
        if self._info.step_cost and not spec.names_code:
            cheap = int(_SAMPLE_SECONDS / (self._info.step_cost * self._info.horizon))
            self._sample_size = min(count, max(_SMALLEST_SAMPLE, cheap))
        self._policies = dict(zip(("agent", "validator"), spec.policies, strict=False))
        self._results: dict[tuple[str, bool], Results] = {}
        self.provisional: list[Finding] = []
        """The findings that a campaign or a measurement settles from its own episodes."""

    def check_spaces(self) -> Iterator[Finding]:
        """Runs each policy on a few cases, and yields whether it fits the environment's spaces."""
        terms = describe_term_sizes(self.manifest)
        for role, policy in self._policies.items():
            self._progress(name := f"{role} spaces")
            try:
                spaces = self._runner.simulation.describe(
                    self.manifest.spec.env.with_wrappers_of(policy)
                ).spaces
                results = self._run_first(role, _FEW_CASES)
            except SetupError as error:
                detail = f"The {role} cannot run in {self.manifest.spec.env.name!r}. {error}{terms}"
                yield Finding(name=name, passed=False, detail=detail)
                continue
            if not all(results.errors):
                yield Finding(name=name, passed=True, detail=f"The {role} takes {spaces}.{terms}")
            elif self._thorough and self._info.external:
                # As one item among the simulator's, which an exception would hide.
                yield self._error_finding(role, self._cases, results)
            elif blamed := self._blame_adapter():
                yield from blamed
            else:
                error = self._describe_first_error(self._cases, results)
                raise EpisodeError(f"With the {role}, {error}")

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
        yield from self._check_requirements()
        for role in self._policies:
            yield from self._check_baseline(role)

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
            self._results.clear()
        return Finding(name=name, passed=True, detail=detail)

    def _blame_adapter(self) -> list[Finding]:
        """Returns the finding that a mistake in a robot's adapter explains its errors, if so."""
        findings = check_adapter(self.manifest, self._runner, self._progress)
        return [f for f in findings if not f.passed and f.notice and f.notice.is_blocking]

    def _test_repeatability(self) -> Repeatability:
        """Runs cases together and alone: many, unless episodes are known to be independent."""
        spec, count = self.manifest.spec, _THOROUGH_REPEATS if self._thorough else _BRIEF_REPEATS
        if (self._info.default_agent or self._info.independent_episodes) and not spec.names_code:
            # That leaves little more than the policy's rounding to test.
            count, first = _FEW_CASES, self._run_first("agent", _FEW_CASES)
            if seems_repeatable(self._runner, spec.env, spec.agent, self._cases[:count], first):
                return Repeatability()
        cases = draw_sample_block(self._runner.simulation, spec, count)
        return check_repeatability(self._runner, spec.env, spec.agent, cases)

    def _check_declarations(self) -> list[Finding]:
        """Returns the findings about the crash rule, the horizon and the other declarations."""
        self._progress("random cases")
        cautions = SetupCautions(self.manifest, self._runner.simulation)
        count = self._sample_size if self._thorough else _FEW_CASES
        findings = cautions.findings(count_evidence(self._run_first("agent", count)))
        known = cautions.findings({})
        has_new_caution = any(finding.caution and finding not in known for finding in findings)
        if not all(finding.passed for finding in findings) or (self._thorough and has_new_caution):
            findings = cautions.findings(count_evidence(self._run_first("agent", len(self._cases))))
        return findings

    def _check_agreement(self) -> Finding:
        """Returns whether enough cases end alike twice, in a simulator that is not repeatable."""
        self._progress(name := "replay agreement")
        spec, first = self.manifest.spec, self._run_first("agent", _FEW_CASES)
        again = self._runner.run(spec.env, spec.agent, self._cases[: len(first)])
        alike = int(((first.outcomes == again.outcomes) & (again.outcomes != Outcome.ERROR)).sum())
        detail = (
            f"{alike} of {len(first)} cases ended alike when run again, and "
            f"{same_episodes(first, again).sum()} gave the very same episode"
        )
        passed = alike >= _MIN_AGREEMENT * len(first)
        advice = "." if passed else ", so few crashes would recur; see the environment's docs."
        return Finding(name=name, passed=passed, detail=detail + advice)

    def _check_requirements(self) -> list[Finding]:
        """Returns for each requirement whether the agent meets it when nothing disturbs it."""
        names, declared = self._info.requirements, self.manifest.spec.env.requirements or {}
        if not names:
            return []
        self._progress("requirements")
        # A few cases are enough, if they show nothing wrong.
        for count in (self._sample_size if self._thorough else _FEW_CASES, _BRIEF_CASES):
            results = self._run_first("agent", min(count, _BRIEF_CASES), undisturbed=True)
            findings = [_requirement_finding(name, results, name in declared) for name in names]
            if all(finding.passed for finding in findings):
                break
        return findings

    def _check_baseline(self, role: str) -> Iterator[Finding]:
        """Yields whether the agent or the validator succeeds on enough random cases."""
        self._progress(name := f"{role} baseline")
        results = self._run_first(role, self._sample_size if self._thorough else _FEW_CASES)
        failures, complete = self._count_failures(results), int(results.complete.sum())
        if failures > _DOUBTFUL_RATE * complete or complete < 2:
            results = self._run_first(role, len(self._cases))
            failures, complete = self._count_failures(results), int(results.complete.sum())
        if self._thorough:
            yield from self._check_errors(role, results)
        passed = failures < _IMPLAUSIBLE_RATE * complete
        detail = (
            f"The {role} {describe_failing(self._info)} on {failures} of {complete} random cases."
        )
        if not complete:
            detail = f"The environment refused all of {len(results)} random cases."
        elif not passed and self._info.external:
            detail = f"{detail[:-1]}, so its set-up or the simulator is probably wrong."
        elif not passed and self._copes_undisturbed(role):
            notice = RANGES_TOO_HARSH(role=role, failures=failures, cases=complete)
            yield Finding.of(name, notice)
            return
        elif not passed:
            detail = (
                f"{detail[:-1]}, which leaves nothing to search for. Either it is that weak on "
                "these inputs, or the crash rule, the arguments or the wrappers are not the ones "
                "that it was trained for."
            )
            detail = " ".join([detail, *notice_texts(self._policies[role].notices)])
        yield Finding(name=name, passed=passed, detail=detail)

    def _check_errors(self, role: str, results: Results) -> Iterator[Finding]:
        """Yields a failed finding if an episode ended in an error.

        A small sample could miss a rare one, so it is followed by cases in which all disturbances
        are at their strongest, where a simulation is likeliest to blow up.
        """
        spec, cases = self.manifest.spec, self._cases
        if not any(results.errors) and len(results) < len(cases) and spec.env.disturbances:
            cases = at_strongest(self._info.input_space, cases[:_FEW_CASES])
            results = self._runner.run(spec.env, self._policies[role], cases)
        if any(results.errors):
            yield self._error_finding(role, cases, results)

    def _count_failures(self, results: Results) -> int:
        """Counts the crashes that cast doubt on the set-up.

        Where the environment brings requirements of its own, which many sound policies break under
        disturbances, only the crash rule counts.
        """
        if self._info.requirements.keys() <= (self.manifest.spec.env.requirements or {}).keys():
            return int(results.crashed.sum())
        return int((failure_masks(self._info.requirements, results)[0] & results.crashed).sum())

    def _copes_undisturbed(self, role: str) -> bool:
        """Returns whether disturbances are declared, and the policy does well without them."""
        if not self.manifest.spec.env.disturbances:
            return False
        results = self._run_first(role, _BRIEF_CASES, undisturbed=True)
        return bool(self._count_failures(results) < _IMPLAUSIBLE_RATE * results.complete.sum())

    def _run_first(self, role: str, count: int, undisturbed: bool = False) -> Results:
        """Returns the agent's or the validator's results on the first cases, each run only once."""
        env = self.manifest.spec.env
        disabled = list(env.disturbances) if undisturbed else []
        known = self._results.get(key := (role, bool(disabled)))
        if len(cases := self._cases[len(known or ()) : count]):
            new = self._runner.run(env, self._policies[role], cases, disabled=disabled)
            self._results[key] = Results.concatenate([known, new]) if known else new
        return self._results[key][:count]

    def _error_finding(self, role: str, cases: Cases, results: Results) -> Finding:
        """Returns the failed finding for a policy some of whose episodes ended in an error."""
        detail = self._describe_first_error(cases, results)
        return Finding(name=f"{role} errors", passed=False, detail=detail, infrastructure=True)

    def _describe_first_error(self, cases: Cases, results: Results) -> str:
        """Says how many episodes ended in an error, and gives the first one's case and message."""
        row = next(row for row, error in enumerate(results.errors) if error)
        case = self._info.show_case(cases, row)
        share = f"{sum(map(bool, results.errors))} of {len(results)}"
        return f"{share} cases ended in an error, first {case}. {results.errors[row]}"


def _requirement_finding(name: str, results: Results, is_declared: bool) -> Finding:
    """Returns how often the agent breaks a requirement in `results`, where no disturbance acted.

    The finding fails if nearly all cases break a formula that the user declared.
    """
    margins = results.extras[margin_name(name)][results.complete]
    broken, least = int((margins < 0).sum()), float(np.min(margins, initial=UNBOUNDED))
    title, is_finite = f"requirement {name}", abs(least) < UNBOUNDED
    if not broken:
        margin = f"; its least margin is {least:.3g}" if is_finite else ""
        detail = (
            f"Undisturbed, the agent meets {name!r} in all of {len(margins)} random cases{margin}."
        )
        return Finding(name=title, passed=True, detail=detail)
    notice = BROKEN_UNDISTURBED(
        requirement=name,
        broken=broken,
        cases=len(margins),
        margins=f", with margins down to {least:.3g}" if is_finite else "",
    )
    if not is_declared or broken < _IMPLAUSIBLE_RATE * len(margins):
        return Finding.of(title, notice)
    detail = f"{notice.message[:-1]}, which leaves nothing to search for; check its formula."
    return Finding(name=title, passed=False, detail=detail)
