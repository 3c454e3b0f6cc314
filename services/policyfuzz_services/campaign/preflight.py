"""Tries a set-up on a few cases, to catch what would make a whole campaign meaningless."""

from collections.abc import Iterator

from policyfuzz_services.campaign.cautions import SetupCautions, count_evidence, undisturbed_finding
from policyfuzz_services.campaign.episode_checks import Effects, examine_independence, same_episodes
from policyfuzz_services.campaign.robot_preflight import WalkingTest, describe_term_sizes
from policyfuzz_services.domain.errors import EpisodeError, SetupError
from policyfuzz_services.domain.failures import failure_masks
from policyfuzz_services.domain.notices.campaigns import ALWAYS_FAILS, RANGES_TOO_HARSH
from policyfuzz_services.domain.notices.notice import deduplicate_notices, notice_texts
from policyfuzz_services.domain.records import Cases, Outcome, Results
from policyfuzz_services.domain.spec import PolicySpec, ResolvedSpec
from policyfuzz_services.domain.summary import Finding, Manifest
from policyfuzz_services.rollout.random_cases import draw_sample_block
from policyfuzz_services.rollout.runner import Runner

_FEW, _ENOUGH, _THOROUGH = 4, 40, 200
_INDEPENDENCE_BRIEF, _INDEPENDENCE_THOROUGH = 128, 512
_IMPLAUSIBLE_RATE = 0.9
_LEAST_AGREEMENT = 0.75
_OF_WEAK_AGENT = ("agent baseline", "requirement ")


def run_preflight(manifest: Manifest, runner: Runner, has_gate: bool = False) -> Manifest:
    """The brief form, run before each campaign. What cannot run is refused even if forced.

    Returns the manifest to run, whose episodes run one at a time if they have to. Work that
    `has_gate` goes on with an agent that nearly always fails, since that deserves a verdict.
    """
    preflight, notices = _Preflight(manifest, runner, thorough=False), []
    preflight.refuse_unfit()
    if not manifest.spec.force:
        for finding in preflight.behaviour():
            if has_gate and not finding.passed and finding.name.startswith(_OF_WEAK_AGENT):
                notices.append(ALWAYS_FAILS(finding=finding.detail))
                continue
            if not finding.passed:
                raise SetupError(f"{finding.detail} To run anyway, pass --force.")
            # The others are stored with the agent, since no later episode could find them again.
            if finding not in preflight.provisional:
                notices += finding.notices
    elif manifest.environment.repeatable:
        preflight.repeatability()
    spec = preflight.manifest.spec
    agent = spec.agent.replace(notices=deduplicate_notices([*spec.agent.notices, *notices]))
    return preflight.manifest.replace(spec=spec.replace(agent=agent))


def check_runnable(manifest: Manifest, runner: Runner) -> None:
    """Refuses only what cannot run."""
    _Preflight(manifest, runner, thorough=False).refuse_unfit()


def isolate_episodes_if_needed(manifest: Manifest, runner: Runner) -> Manifest:
    """Returns the manifest, with episodes one at a time if they have to be."""
    preflight = _Preflight(manifest, runner, thorough=False)
    preflight.repeatability()
    return preflight.manifest


def examine(manifest: Manifest, runner: Runner) -> list[Finding]:
    env, is_external = manifest.spec.env, manifest.environment.external
    findings = runner.simulation.examine(env) if is_external else []
    if not all(finding.passed for finding in findings):
        return findings
    preflight = _Preflight(manifest, runner, thorough=True)
    findings += preflight.spaces()
    if all(finding.passed for finding in findings):
        findings += preflight.behaviour()
    return findings + runner.simulation.examine(env, afterwards=True)


class _Preflight:
    def __init__(self, manifest: Manifest, runner: Runner, thorough: bool) -> None:
        self.manifest = manifest
        spec = manifest.spec
        self._info = manifest.environment
        self._runner = runner
        self._thorough = thorough
        # As many as take about ten seconds, for an environment as slow as a driving simulator too.
        affordable = max(_FEW, int(10 * self._info.nominal_rate))
        count = min(_THOROUGH if thorough else _ENOUGH, affordable)
        self._cases = draw_sample_block(runner.simulation, spec, count)
        self._policies = dict(zip(("agent", "validator"), spec.policies, strict=False))
        self._first: dict[str, Results] = {}
        self._all: dict[str, Results] = {}
        self.provisional: list[Finding] = []
        """The findings that a campaign or a measurement settles from its own episodes."""

    @property
    def _spec(self) -> ResolvedSpec:
        return self.manifest.spec

    def spaces(self) -> Iterator[Finding]:
        terms = describe_term_sizes(self.manifest)
        for role, policy in self._policies.items():
            name = f"{role} spaces"
            try:
                spaces = self._runner.simulation.describe(self._spec.env.seen_by(policy)).spaces
                self._first[role] = results = self._run(policy, self._cases[:_FEW])
            except SetupError as error:
                detail = f"The {role} cannot run in {self._spec.env.name!r}. {error}{terms}"
                yield Finding(name=name, passed=False, detail=detail)
                continue
            if not all(results.errors):
                yield Finding(name=name, passed=True, detail=f"The {role} takes {spaces}.{terms}")
            elif self._thorough and self._info.external:
                # As one item among the simulator's, which an exception would hide.
                yield self._errors(role, results)
            else:
                raise EpisodeError(f"With the {role}, {self._first_error(results)}")

    def refuse_unfit(self) -> None:
        for finding in self.spaces():
            if not finding.passed:
                raise SetupError(finding.detail)

    def behaviour(self) -> Iterator[Finding]:
        if self._info.robot:
            yield (walking := WalkingTest(self.manifest, self._runner).finding())
            # Everything else would only repeat that the robot falls.
            if not walking.passed:
                return
        if self._info.repeatable:
            yield (repeats := self.repeatability())
            # Where episodes differ anyway, every coordinate would seem to have an effect.
            if repeats.passed:
                yield from Effects(self.manifest, self._runner, self._cases).findings()
        elif self._thorough:
            yield self._agreement()
        self.provisional = self._declarations()
        yield from self.provisional
        yield from self._requirements()
        for role in self._policies:
            yield from self._baseline(role)

    def repeatability(self) -> Finding:
        """From here on episodes run one at a time, if that is what makes them repeat."""
        spec, name = self._spec, "repeatability"
        count = _INDEPENDENCE_THOROUGH if self._thorough else _INDEPENDENCE_BRIEF
        if (self._info.default_agent or self._info.robot) and not spec.names_code:
            # A benchmark's episodes are independent, which leaves the policy's rounding to test.
            count = _FEW
        cases = draw_sample_block(self._runner.simulation, spec, count)
        found = examine_independence(self._runner, spec.env, spec.agent, cases)
        if found.unrepeatable:
            detail = (
                f"The case {self._info.show_case(found.unrepeatable, 0)} gave two different "
                "episodes, even alone, so crashes would not replay; take all randomness from the "
                "seed of reset(), that of global generators too, keep no state between episodes, "
                "and have a policy in Python act deterministically."
            )
            return Finding(name=name, passed=False, detail=detail)
        detail = "The same case gives the same episode."
        if found.shares_state:
            detail = (
                "Episodes in one process share state, such as a global generator or a simulator, "
                "so they run one at a time; then the same case gives the same episode."
            )
            alone = spec.replace(env=spec.env.replace(one_at_a_time=True))
            self.manifest = self.manifest.replace(spec=alone)
            self._first = {r: self._run(p, self._cases[:_FEW]) for r, p in self._policies.items()}
        return Finding(name=name, passed=True, detail=detail)

    def _declarations(self) -> list[Finding]:
        setup_cautions = SetupCautions(self.manifest, self._runner.simulation)
        findings = setup_cautions.findings(count_evidence(self._first["agent"]))
        if self._thorough or not all(finding.passed for finding in findings):
            findings = setup_cautions.findings(count_evidence(self._on_all_cases("agent")))
        return findings

    def _agreement(self) -> Finding:
        first = self._first["agent"]
        again = self._run(self._spec.agent, self._cases[: len(first)])
        alike = int(((first.outcomes == again.outcomes) & (again.outcomes != Outcome.ERROR)).sum())
        detail = (
            f"{alike} of {len(first)} cases ended alike when run again, and "
            f"{same_episodes(first, again).sum()} gave the very same episode"
        )
        passed = alike >= _LEAST_AGREEMENT * len(first)
        advice = "." if passed else ", so few crashes would recur; see the environment's docs."
        return Finding(name="replay agreement", passed=passed, detail=detail + advice)

    def _requirements(self) -> list[Finding]:
        def judged(results: Results) -> list[Finding]:
            declared = self._spec.env.requirements or {}
            return [
                undisturbed_finding(name, results, _IMPLAUSIBLE_RATE, name in declared)
                for name in self._info.requirements
            ]

        if not self._info.requirements:
            return []
        findings = judged(self._undisturbed("agent", self._cases[:_FEW]))
        if self._thorough or not all(finding.passed for finding in findings):
            findings = judged(self._undisturbed("agent", self._cases[:_ENOUGH]))
        return findings

    def _baseline(self, role: str) -> Iterator[Finding]:
        results = self._first[role]
        if self._thorough or results.passed.sum() < 2:
            results = self._on_all_cases(role)
        if self._thorough and any(results.errors):
            yield self._errors(role, results)
        failures, complete = self._failures(results), int(results.complete.sum())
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

    def _failures(self, results: Results) -> int:
        """Counts the crashes that cast doubt on the set-up, which for a robot are its falls."""
        if self._info.robot:
            return int((failure_masks(self._info.requirements, results)[0] & results.crashed).sum())
        return int(results.crashed.sum())

    def _copes_undisturbed(self, role: str) -> bool:
        if not self._spec.env.disturbances:
            return False
        results = self._undisturbed(role, self._cases[:_ENOUGH])
        return bool(self._failures(results) < _IMPLAUSIBLE_RATE * results.complete.sum())

    def _undisturbed(self, role: str, cases: Cases) -> Results:
        env = self._spec.env
        return self._runner.run(env, self._policies[role], cases, disabled=list(env.disturbances))

    def _on_all_cases(self, role: str) -> Results:
        if role not in self._all:
            self._all[role] = self._run(self._policies[role], self._cases)
        return self._all[role]

    def _run(self, policy: PolicySpec, cases: Cases) -> Results:
        return self._runner.run(self._spec.env, policy, cases)

    def _errors(self, role: str, results: Results) -> Finding:
        detail = self._first_error(results)
        return Finding(name=f"{role} errors", passed=False, detail=detail, infrastructure=True)

    def _first_error(self, results: Results) -> str:
        row = next(row for row, error in enumerate(results.errors) if error)
        case = self._info.show_case(self._cases, row)
        share = f"{sum(map(bool, results.errors))} of {len(results)}"
        return f"{share} cases ended in an error, first {case}. {results.errors[row]}"
