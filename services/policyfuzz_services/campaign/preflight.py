"""The preflight, which tries a set-up on a few cases before a campaign is spent on it."""

from collections.abc import Iterator

import numpy as np

from policyfuzz_services.campaign.cautions import SetupCautions, count_evidence
from policyfuzz_services.campaign.episode_checks import EffectCheck, check_repeatability
from policyfuzz_services.domain.errors import EpisodeError, SetupError
from policyfuzz_services.domain.failures import UNBOUNDED, failure_masks, margin_name
from policyfuzz_services.domain.notices.campaigns import ALWAYS_FAILS, RANGES_TOO_HARSH
from policyfuzz_services.domain.notices.environments import BROKEN_UNDISTURBED
from policyfuzz_services.domain.notices.notice import deduplicate_notices, notice_texts
from policyfuzz_services.domain.records import Cases, Outcome, Results
from policyfuzz_services.domain.spec import PolicySpec
from policyfuzz_services.domain.summary import Finding, Manifest
from policyfuzz_services.robot.preflight.checks import check_adapter, describe_term_sizes
from policyfuzz_services.rollout.random_cases import draw_sample_block
from policyfuzz_services.rollout.runner import Runner, same_episodes

_FEW_CASES, _BRIEF_CASES, _THOROUGH_CASES = 4, 40, 200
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


def run_full_preflight(manifest: Manifest, runner: Runner) -> list[Finding]:
    """Runs the thorough preflight of `policyfuzz check`, and returns all its findings."""
    env, is_external = manifest.spec.env, manifest.environment.external
    findings = runner.simulation.examine(env) if is_external else []
    if not all(finding.passed for finding in findings):
        return findings
    preflight = _Preflight(manifest, runner, thorough=True)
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

    def __init__(self, manifest: Manifest, runner: Runner, thorough: bool) -> None:
        """Draws the random cases that the checks share: more if `thorough`, fewer if slow."""
        self.manifest = manifest
        spec = manifest.spec
        self._info = manifest.environment
        self._runner = runner
        self._thorough = thorough
        # As many as take about ten seconds, for an environment as slow as a driving simulator too.
        affordable = max(_FEW_CASES, int(10 * self._info.nominal_rate))
        count = min(_THOROUGH_CASES if thorough else _BRIEF_CASES, affordable)
        self._cases = draw_sample_block(runner.simulation, spec, count)
        self._policies = dict(zip(("agent", "validator"), spec.policies, strict=False))
        self._first_results: dict[str, Results] = {}
        self._all_results: dict[str, Results] = {}
        self.provisional: list[Finding] = []
        """The findings that a campaign or a measurement settles from its own episodes."""

    def check_spaces(self) -> Iterator[Finding]:
        """Runs each policy on a few cases, and yields whether it fits the environment's spaces."""
        terms = describe_term_sizes(self.manifest)
        for role, policy in self._policies.items():
            name = f"{role} spaces"
            try:
                spaces = self._runner.simulation.describe(
                    self.manifest.spec.env.with_wrappers_of(policy)
                ).spaces
                self._first_results[role] = results = self._run(policy, self._cases[:_FEW_CASES])
            except SetupError as error:
                detail = f"The {role} cannot run in {self.manifest.spec.env.name!r}. {error}{terms}"
                yield Finding(name=name, passed=False, detail=detail)
                continue
            if not all(results.errors):
                yield Finding(name=name, passed=True, detail=f"The {role} takes {spaces}.{terms}")
            elif self._thorough and self._info.external:
                # As one item among the simulator's, which an exception would hide.
                yield self._error_finding(role, results)
            else:
                raise EpisodeError(f"With the {role}, {self._describe_first_error(results)}")

    def raise_unless_runnable(self) -> None:
        """Raises `SetupError` if a policy does not fit the environment's spaces."""
        for finding in self.check_spaces():
            if not finding.passed:
                raise SetupError(finding.detail)

    def check_behaviour(self) -> Iterator[Finding]:
        """Yields the findings about repeatability, effects, declarations and failure rates."""
        for finding in check_adapter(self.manifest, self._runner):
            yield finding
            # Everything else would only repeat that the robot fails.
            if not finding.passed:
                return
        if self._info.repeatable:
            yield (repeats := self.check_repeats())
            # Where episodes differ anyway, every coordinate would seem to have an effect.
            if repeats.passed:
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
        count = _THOROUGH_REPEATS if self._thorough else _BRIEF_REPEATS
        if (self._info.default_agent or self._info.robot) and not spec.names_code:
            # A benchmark's episodes are independent, which leaves the policy's rounding to test.
            count = _FEW_CASES
        cases = draw_sample_block(self._runner.simulation, spec, count)
        repeats = check_repeatability(self._runner, spec.env, spec.agent, cases)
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
            for role, policy in self._policies.items():
                self._first_results[role] = self._run(policy, self._cases[:_FEW_CASES])
        return Finding(name=name, passed=True, detail=detail)

    def _check_declarations(self) -> list[Finding]:
        """Returns the findings about the crash rule, the horizon and the other declarations."""
        setup_cautions = SetupCautions(self.manifest, self._runner.simulation)
        findings = setup_cautions.findings(count_evidence(self._first_results["agent"]))
        if self._thorough or not all(finding.passed for finding in findings):
            findings = setup_cautions.findings(count_evidence(self._run_all_cases("agent")))
        return findings

    def _check_agreement(self) -> Finding:
        """Returns whether enough cases end alike twice, in a simulator that is not repeatable."""
        first = self._first_results["agent"]
        again = self._run(self.manifest.spec.agent, self._cases[: len(first)])
        alike = int(((first.outcomes == again.outcomes) & (again.outcomes != Outcome.ERROR)).sum())
        detail = (
            f"{alike} of {len(first)} cases ended alike when run again, and "
            f"{same_episodes(first, again).sum()} gave the very same episode"
        )
        passed = alike >= _MIN_AGREEMENT * len(first)
        advice = "." if passed else ", so few crashes would recur; see the environment's docs."
        return Finding(name="replay agreement", passed=passed, detail=detail + advice)

    def _check_requirements(self) -> list[Finding]:
        """Returns for each requirement whether the agent meets it when nothing disturbs it."""
        names, declared = self._info.requirements, self.manifest.spec.env.requirements or {}
        if not names:
            return []
        # A few cases are enough for the brief preflight, if they show nothing wrong.
        for count in (_BRIEF_CASES,) if self._thorough else (_FEW_CASES, _BRIEF_CASES):
            results = self._run_undisturbed("agent", self._cases[:count])
            findings = [_requirement_finding(name, results, name in declared) for name in names]
            if all(finding.passed for finding in findings):
                break
        return findings

    def _check_baseline(self, role: str) -> Iterator[Finding]:
        """Yields whether the agent or the validator succeeds on enough random cases."""
        results = self._first_results[role]
        if self._thorough or results.passed.sum() < 2:
            results = self._run_all_cases(role)
        if self._thorough and any(results.errors):
            yield self._error_finding(role, results)
        failures, complete = self._count_failures(results), int(results.complete.sum())
        passed = failures < _IMPLAUSIBLE_RATE * complete
        verb = "falls" if self._info.robot else "fails"
        detail = f"The {role} {verb} on {failures} of {complete} random cases."
        if not complete:
            detail = f"The environment refused all of {len(results)} random cases."
        elif not passed and self._info.external:
            detail = f"{detail[:-1]}, so its set-up or the simulator is probably wrong."
        elif not passed and self._copes_undisturbed(role):
            notice = RANGES_TOO_HARSH(role=role, failures=failures, cases=complete)
            yield Finding.of(f"{role} baseline", notice)
            return
        elif not passed:
            detail = (
                f"{detail[:-1]}, which leaves nothing to search for. Either it is that weak on "
                "these inputs, or the crash rule, the arguments or the wrappers are not the ones "
                "that it was trained for."
            )
            detail = " ".join([detail, *notice_texts(self._policies[role].notices)])
        yield Finding(name=f"{role} baseline", passed=passed, detail=detail)

    def _count_failures(self, results: Results) -> int:
        """Counts the crashes that cast doubt on the set-up, which for a robot are its falls."""
        if self._info.robot:
            return int((failure_masks(self._info.requirements, results)[0] & results.crashed).sum())
        return int(results.crashed.sum())

    def _copes_undisturbed(self, role: str) -> bool:
        """Returns whether disturbances are declared, and the policy does well without them."""
        if not self.manifest.spec.env.disturbances:
            return False
        results = self._run_undisturbed(role, self._cases[:_BRIEF_CASES])
        return bool(self._count_failures(results) < _IMPLAUSIBLE_RATE * results.complete.sum())

    def _run_undisturbed(self, role: str, cases: Cases) -> Results:
        """Runs the agent or the validator on the cases, with every disturbance turned off."""
        env = self.manifest.spec.env
        return self._runner.run(env, self._policies[role], cases, disabled=list(env.disturbances))

    def _run_all_cases(self, role: str) -> Results:
        """Runs the agent or the validator on all the cases, once, and returns the results."""
        if role not in self._all_results:
            self._all_results[role] = self._run(self._policies[role], self._cases)
        return self._all_results[role]

    def _run(self, policy: PolicySpec, cases: Cases) -> Results:
        """Runs a policy on the cases, in the environment of the present manifest."""
        return self._runner.run(self.manifest.spec.env, policy, cases)

    def _error_finding(self, role: str, results: Results) -> Finding:
        """Returns the failed finding for a policy some of whose episodes ended in an error."""
        detail = self._describe_first_error(results)
        return Finding(name=f"{role} errors", passed=False, detail=detail, infrastructure=True)

    def _describe_first_error(self, results: Results) -> str:
        """Says how many episodes ended in an error, and gives the first one's case and message."""
        row = next(row for row, error in enumerate(results.errors) if error)
        case = self._info.show_case(self._cases, row)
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
