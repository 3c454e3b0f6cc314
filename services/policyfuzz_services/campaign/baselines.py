"""The preflight's random cases, and its findings about how often the policies fail on them."""

from collections.abc import Iterator

import numpy as np

from policyfuzz_services.campaign.episode_checks import at_strongest
from policyfuzz_services.domain.failures import UNBOUNDED, ending_verb, failure_masks, margin_name
from policyfuzz_services.domain.notices.campaigns import RANGES_TOO_HARSH
from policyfuzz_services.domain.notices.environments import BROKEN_UNDISTURBED
from policyfuzz_services.domain.notices.notice import notice_texts
from policyfuzz_services.domain.records import Cases, Results
from policyfuzz_services.domain.summary import Finding, Manifest
from policyfuzz_services.robot.preflight.checks import named_endings
from policyfuzz_services.rollout.random_cases import draw_sample_block
from policyfuzz_services.rollout.runner import Runner

FEW_CASES = 4
_BRIEF_CASES, _THOROUGH_CASES = 40, 200
_SAMPLE_SECONDS, _SMALLEST_SAMPLE = 3.0, 12
_DOUBTFUL_RATE, _IMPLAUSIBLE_RATE = 0.6, 0.9


class Baselines:
    """Runs the agent and the validator on a sample of random cases, which grows after a doubt."""

    def __init__(self, manifest: Manifest, runner: Runner, thorough: bool) -> None:
        """Draws the cases: more if `thorough`, and fewer if they are slow."""
        spec, info = manifest.spec, manifest.environment
        self._env, self._info, self._runner, self._thorough = spec.env, info, runner, thorough
        self.policies = dict(zip(("agent", "validator"), spec.policies, strict=False))
        # As many as take about ten seconds, for an environment as slow as a driving simulator too.
        affordable = max(FEW_CASES, int(10 * info.nominal_rate))
        count = min(_THOROUGH_CASES if thorough else _BRIEF_CASES, affordable)
        self.cases = draw_sample_block(runner.simulation, spec, count)
        self.sample_size = count if thorough else FEW_CASES
        """How many of the cases run if they show nothing wrong."""
        if info.step_cost and not spec.imports_code:
            cheap = int(_SAMPLE_SECONDS / (info.step_cost * info.horizon))
            self.sample_size = min(self.sample_size, max(_SMALLEST_SAMPLE, cheap))
        self._results: dict[tuple[str, bool], Results] = {}

    def results(self, role: str, count: int | None = None, undisturbed: bool = False) -> Results:
        """Returns a policy's results on the first `count` cases or on all, each run only once."""
        disabled = list(self._env.disturbances) if undisturbed else []
        known = self._results.get(key := (role, bool(disabled)))
        if len(cases := self.cases[len(known or ()) : count]):
            new = self._runner.run(self._env, self.policies[role], cases, disabled=disabled)
            self._results[key] = Results.concatenate([known, new]) if known else new
        return self._results[key][:count]

    def isolate_episodes(self) -> None:
        """Forgets all results, and runs episodes one at a time from now on."""
        self._env = self._env.replace(one_at_a_time=True)
        self._results.clear()

    def requirement_findings(self) -> list[Finding]:
        """Returns for each requirement whether the agent meets it when nothing disturbs it."""
        names, declared = self._info.requirements, self._env.requirements or {}
        for count in (min(self.sample_size, _BRIEF_CASES), _BRIEF_CASES):
            results = self.results("agent", count, undisturbed=True)
            findings = [_requirement_finding(name, results, name in declared) for name in names]
            if all(finding.passed for finding in findings):
                break
        return findings

    def findings(self, role: str) -> Iterator[Finding]:
        """Yields whether the agent or the validator succeeds on enough random cases."""
        name, results = f"{role} baseline", self.results(role, self.sample_size)
        if self._count_failures(results) + (~results.complete).sum() > _DOUBTFUL_RATE * len(
            results
        ):
            results = self.results(role)
        if self._thorough:
            yield from self._check_errors(role, results)
        failures, complete = self._count_failures(results), int(results.complete.sum())
        passed = failures < _IMPLAUSIBLE_RATE * complete
        detail = f"The {role} {self._describe_failures(results)}."
        if not complete:
            detail = f"The environment refused all of {len(results)} random cases."
        elif not passed and self._info.external:
            detail = f"{detail[:-1]}, so its set-up or the simulator is probably wrong."
        elif not passed and self._copes_undisturbed(role):
            yield Finding.of(name, RANGES_TOO_HARSH(role=role, failures=failures, cases=complete))
            return
        elif not passed:
            detail = (
                f"{detail[:-1]}, which leaves nothing to search for. Either it is that weak on "
                "these inputs, or the crash rule, the arguments or the wrappers are not the ones "
                "that it was trained for."
            )
            detail = " ".join([detail, *notice_texts(self.policies[role].notices)])
        yield Finding(name=name, passed=passed, detail=detail)

    def error_finding(self, role: str, cases: Cases, results: Results) -> Finding:
        """Returns the failed finding that counts a policy's errors, and gives the first one."""
        row = next(row for row, error in enumerate(results.errors) if error)
        case = self._info.show_case(cases, row)
        share = f"{sum(map(bool, results.errors))} of {len(results)}"
        detail = f"{share} cases ended in an error, first {case}. {results.errors[row]}"
        return Finding(name=f"{role} errors", passed=False, detail=detail, infrastructure=True)

    def _check_errors(self, role: str, results: Results) -> Iterator[Finding]:
        """Yields a failed finding if an episode ended in an error.

        A small sample could miss a rare one, so it is followed by cases in which all disturbances
        are at their strongest, where a simulation is likeliest to blow up.
        """
        cases = self.cases
        if not any(results.errors) and len(results) < len(cases) and self._env.disturbances:
            cases = at_strongest(self._info.input_space, cases[:FEW_CASES])
            results = self._runner.run(self._env, self.policies[role], cases)
        if any(results.errors):
            yield self.error_finding(role, cases, results)

    def _count_failures(self, results: Results) -> int:
        """Counts the crashes that cast doubt on the set-up: the named endings, or else all."""
        if named_endings(self._info) is None:
            return int(results.crashed.sum())
        return int((failure_masks(self._info.requirements, results)[0] & results.crashed).sum())

    def _describe_failures(self, results: Results) -> str:
        """Says on how many cases a policy fails, as a predicate that keeps named endings apart."""
        endings, failures = named_endings(self._info), self._count_failures(results)
        cases, others = f"{results.complete.sum()} random cases", results.crashed.sum() - failures
        if endings == []:
            return f"breaks a requirement on {others} of {cases}"
        verb = " or ".join(map(ending_verb, endings)) if endings else "fails"
        more = f", and breaks a requirement on {others} more" if others else ""
        return f"{verb} on {failures} of {cases}{more}"

    def _copes_undisturbed(self, role: str) -> bool:
        """Returns whether disturbances are declared, and the policy does well without them."""
        if not self._env.disturbances:
            return False
        results = self.results(role, _BRIEF_CASES, undisturbed=True)
        return bool(self._count_failures(results) < _IMPLAUSIBLE_RATE * results.complete.sum())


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
