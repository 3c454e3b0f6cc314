"""Sets a new agent up as the old one was, and runs the comparison.

Compares a new agent with a campaign's own: on its stored cases, and on fresh ones.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.campaign.cautions import SetupCautions, count_evidence, crash_rule_evidence
from policyfuzz_services.campaign.preflight import isolate_episodes_if_needed
from policyfuzz_services.campaign.resolve import resolve_policy
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import EpisodeError, SetupError
from policyfuzz_services.domain.gates import apply_waivers, blocking_notices, decide_gate
from policyfuzz_services.domain.notices.campaigns import CASES_REFUSED, TEST_ERROR
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.randomness import SampleBlock
from policyfuzz_services.domain.records import Cases, Outcome, Results
from policyfuzz_services.domain.services import PolicyStore
from policyfuzz_services.domain.spec import PolicySpec, ResolvedSpec
from policyfuzz_services.domain.statistics import mean_difference
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.regress import report as regress_text
from policyfuzz_services.jobs.regress.evidence import (
    interval_alpha,
    least_default_cases,
    weigh_evidence,
)
from policyfuzz_services.jobs.regress.models import (
    ANY_FAILURE,
    DEFAULT_MARGIN,
    ModeChange,
    Regression,
    RegressOptions,
    RegressSpec,
    ReturnChange,
)
from policyfuzz_services.jobs.regress.notices import (
    LOWER_RETURN,
    NEW_AGENT_UNJUDGED,
    STATISTICS_DROPPED,
    TRIAGE_UNREADABLE,
    UNCONFIRMED_LEFT_OUT,
    UNREPRODUCED,
)
from policyfuzz_services.jobs.scores import ScoredCases, Scores, check_names
from policyfuzz_services.jobs.subject import stale_agent_notices
from policyfuzz_services.jobs.triage.models import Triage, TriageFolder
from policyfuzz_services.metrics.analysis.crashes import read_log
from policyfuzz_services.metrics.store.directory import (
    IS_PASS,
    CampaignDirectory,
    sample_cases,
    sample_rows,
)
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.junit import JunitCase, check_junit_path, to_junit
from policyfuzz_services.reporting.phrases import format_count
from policyfuzz_services.rollout.evaluator import affordable_episodes, split_for_memory
from policyfuzz_services.rollout.random_cases import (
    draw_distinct_cases,
    draw_sample_block,
    held_out_spec,
    sample_notices,
)
from policyfuzz_services.rollout.runner import Runner
from policyfuzz_services.runtime.files import write_atomically


def regress(work: RegressSpec, context: JobContext) -> Regression:
    directory = CampaignDirectory(Path(work.campaign))
    file = check_junit_path(work.junit)
    try:
        triage, notices = TriageFolder(directory.path).read(), []
    except SetupError as error:
        triage, notices = None, [TRIAGE_UNREADABLE(cause=error)]
    context.runner_for(directory)
    new = _new_agent(work, directory.manifest.spec.agent, context.backends.metrics)
    notices += stale_agent_notices(directory, context, work.options.margin or DEFAULT_MARGIN)
    comparison = compare(directory, context, new, work.options, triage, notices)
    if file:
        write_atomically(file, to_junit(comparison.suites, "regress"))
    return comparison.regression


def _new_agent(work: RegressSpec, old: PolicySpec, policies: PolicyStore) -> PolicySpec:
    """What the user does not state about the new agent is as it was for the old one."""
    if (new := resolve_policy(work.agent, None, policies)) is None:
        raise SetupError("Name the new agent with --agent.")
    before = Bundle.from_bytes(policies.get_policy(old.policy)).description
    bundle = Bundle.from_bytes(policies.get_policy(new.policy))
    now = bundle.description
    if bundle.graph and "frame_stack" not in work.stated and now.frame_stack < before.frame_stack:
        stacked = replace(bundle, description=now.replace(frame_stack=before.frame_stack))
        new = new.replace(policy=policies.put_policy(stacked.to_bytes()))
    has_lost_them = before.normalisation and bundle.graph and not now.normalisation
    if has_lost_them and "statistics" not in work.stated:
        new = new.replace(notices=[*new.notices, STATISTICS_DROPPED()])
    if "stochastic" not in work.stated:
        new = new.replace(stochastic=old.stochastic and not now.deterministic_because)
    return new if "wrappers" in work.stated else new.replace(wrappers=old.wrappers)


Change: TypeAlias = Literal[
    "fixed", "still_failing", "newly_failing", "still_passing", "unreproduced", "error"
]

_FEW = 4


@dataclass(frozen=True)
class Comparison:
    regression: Regression
    suites: dict[str, list[JunitCase]]


def compare(
    directory: CampaignDirectory,
    context: JobContext,
    new: PolicySpec,
    options: RegressOptions,
    triage: Triage | None,
    notices: list[Notice],
) -> Comparison:
    """Returns the comparison, whose gate also heeds the caller's `notices`."""
    spec, info = directory.manifest.spec, directory.manifest.environment
    agents, accept = _Agents(directory, context.runner, new), [*spec.accept, *options.accept]
    count = options.cases or max(
        affordable_episodes(info, 20, 0, 5_000), least_default_cases(options)
    )
    agents.refuse_broken()
    with context.counting("running both agents on fresh cases", 2 * count):
        before, after, of_sample = agents.fresh(_fresh_spec(spec, options), count)
    found = weigh_evidence(before, after, check_names(info), options.replace(accept=accept))
    fresh_errors = list(agents.errors)

    crashes = read_log(directory).crashes.cases
    if options.crashes is not None:
        crashes = crashes[sample_rows(crashes.ids, options.crashes)]
    wanted = affordable_episodes(info, 10, 10, 1_000) if options.passes is None else options.passes
    passes = sample_cases(directory, IS_PASS, wanted)
    with context.counting("running the new agent on stored cases", len(crashes) + len(passes)):
        stored = {
            "stored_crashes": list(agents.stored(crashes, Outcome.CRASH)),
            "stored_passes": list(agents.stored(passes, Outcome.PASS)),
        }

    def tests(change: Change) -> list[int]:
        return [own.test for own in itertools.chain(*stored.values()) if own.change == change]

    fixed, still, newly = tests("fixed"), tests("still_failing"), tests("newly_failing")
    notices = [*notices, *agents.set_up_notices(), *of_sample, *found.notices]
    notices += [TEST_ERROR(error=error) for error in agents.errors[:1]]
    if unconfirmed := directory.summary().unconfirmed:
        notices.append(UNCONFIRMED_LEFT_OUT(crashes=format_count(unconfirmed, "stored crash")))
    if unreproduced := len(tests("unreproduced")):
        notices.append(UNREPRODUCED(cases=format_count(unreproduced, "stored case")))
    returns = _return_change(before.returns, after.returns, interval_alpha(options.alpha))
    if returns and returns.difference.high < 0:
        notices.append(LOWER_RETURN())
    evidence = found.gate
    if options.strict and (still or newly):
        evidence = "fail"
    elif agents.errors and evidence == "pass":
        evidence = "inconclusive"
    notices = apply_waivers(notices, accept)
    gate, changes = decide_gate(evidence, notices), dict(found.changes)
    overall = changes.pop(ANY_FAILURE)
    regression = Regression(
        gate=gate,
        evidence=evidence,
        passed=gate == "pass",
        worse=found.worse,
        paired=overall.paired,
        checks=found.checks,
        distinct_episodes=found.distinct_episodes,
        alpha=options.alpha,
        strict=options.strict,
        fixed=len(fixed),
        still_failing=len(still),
        newly_failing=len(newly),
        still_passing=len(tests("still_passing")),
        unreproduced=unreproduced,
        errors=len(agents.errors),
        failing_tests={"still_failing": still, "newly_failing": newly},
        modes=[
            ModeChange(
                mode=mode.number,
                rule=mode.confirmed.text if mode.confirmed else None,
                fixed=len(set(mode.tests).intersection(fixed)),
                still_failing=len(set(mode.tests).intersection(still)),
            )
            for mode in (triage.modes if triage else [])
            if not mode.shared
        ],
        notices=notices,
        difference=overall.difference,
        smallest_visible_loss=overall.paired.smallest_visible_loss(
            options.alpha / len(found.checks)
        ),
        returns=returns,
        requirements=changes,
        margin=options.margin,
    )
    broken = [JunitCase(f"error {n}", "error", error) for n, error in enumerate(fresh_errors, 1)]
    suites = {
        "gate": [regress_text.gate_entry(regression), *broken],
        "requirements": regress_text.requirement_entries(regression),
        "notices": notice_text.junit_cases(notices, blocking_notices(evidence, notices)),
    }
    suites = {name: entries for name, entries in suites.items() if entries}
    suites |= {name: [case.entry(options.strict) for case in rows] for name, rows in stored.items()}
    return Comparison(regression, suites)


def _return_change(before: Array, after: Array, alpha: float) -> ReturnChange | None:
    if not (difference := mean_difference(after - before, alpha)):
        return None
    return ReturnChange(before=before.mean(), after=after.mean(), difference=difference)


def _fresh_spec(spec: ResolvedSpec, options: RegressOptions) -> ResolvedSpec:
    spec = held_out_spec(spec).replace(seed=options.seed)
    if options.env_seed is None:
        return spec
    varies = options.env_seed == "vary"
    return spec.replace(vary_env_seed=varies, env_seed=0 if varies else int(options.env_seed))


@dataclass(frozen=True)
class _Stored:
    test: int
    change: Change
    detail: str

    def entry(self, strict: bool) -> JunitCase:
        name, words = f"test {self.test}", f"{self.change.replace('_', ' ')}: {self.detail}"
        if self.change == "error":
            return JunitCase(name, "error", self.detail)
        if self.change in ("fixed", "still_passing"):
            return JunitCase(name, "passed", words)
        fails = strict and self.change != "unreproduced"
        return JunitCase(name, "failure" if fails else "skipped", words)


class _Agents:
    def __init__(self, directory: CampaignDirectory, runner: Runner, new: PolicySpec) -> None:
        self._spec, self._info = directory.manifest.spec, directory.manifest.environment
        self._manifest, self._runner = directory.manifest, runner
        self._new_spec = self._spec.replace(agent=new, validator=None)
        self._evidence = Counter[str]()
        self._policies = {"old": self._spec.agent, "new": new}
        self.errors: list[str] = []

    def refuse_broken(self) -> None:
        """Pinning an error on each of thousands of cases would take long, and tell no more."""
        cases = draw_sample_block(self._runner.simulation, self._spec, _FEW)
        for role in self._policies:
            try:
                _, errors = self._run(role, cases)
            except SetupError as error:
                raise SetupError(f"The {role} agent cannot run. {error}") from error
            if all(errors):
                raise EpisodeError(errors[0])
        self.errors.clear()
        if self._info.repeatable:
            candidate = self._manifest.replace(spec=self._new_spec)
            env = isolate_episodes_if_needed(candidate, self._runner).spec.env
            self._spec = self._spec.replace(env=env)

    def fresh(self, spec: ResolvedSpec, count: int) -> tuple[Scores, Scores, list[Notice]]:
        """Returns the old agent's scores, the new one's, and notices about their cases.

        The search picked its cases by the old agent's outcomes, so only fresh ones are fair.
        """
        drawn = draw_distinct_cases(self._runner.simulation, spec, count, SampleBlock.REGRESS)
        parts = [[self._scores(role, cases) for role in self._policies] for cases in drawn]
        before, after = map(Scores.concatenate, zip(*parts, strict=True))
        notices = sample_notices(spec, self._info.input_space, count, len(before))
        # Errors have a notice of their own.
        if not self.errors:
            if refused := int(np.sum(~before.complete)):
                notices.append(CASES_REFUSED(refused=refused))
            if unjudged := int(np.sum(before.complete & ~after.complete)):
                notices.append(NEW_AGENT_UNJUDGED(cases=unjudged))
        complete = before.complete & after.complete
        return before[complete], after[complete], notices

    def set_up_notices(self) -> list[Notice]:
        """Returns the doubts about both set-ups, since a wrong old agent is too easy to match."""
        candidate = self._manifest.replace(spec=self._new_spec)
        notices = SetupCautions(candidate, self._runner.simulation).notices(self._evidence)
        of_old = [
            notice.replace(
                facts=notice.facts | {"agent": "old"},
                message=f"In the old agent's campaign: {notice.message}",
            )
            for notice in self._spec.agent.notices
            if notice.is_caution and notice not in notices
        ]
        return [*notices, *of_old]

    def stored(self, cases: Cases, recorded: Outcome) -> Iterator[_Stored]:
        same: Change = "still_failing" if recorded == Outcome.CRASH else "still_passing"
        changed: Change = "fixed" if recorded == Outcome.CRASH else "newly_failing"
        for block in split_for_memory(cases, self._info):
            results, errors = self._run("new", block)
            after = results.outcomes
            # Another CPU rounds in another way, so the old agent must show the difference here.
            rows = np.flatnonzero((after != recorded) & (after != Outcome.ERROR))
            before = np.full(len(block), recorded)
            if len(rows):
                again, own_errors = self._run("old", block[rows])
                before[rows] = again.outcomes
                for row, error in zip(rows.tolist(), own_errors, strict=True):
                    errors[row] = error
            for row, test in enumerate(block.ids.tolist()):
                change = same if after[row] == recorded else changed
                if before[row] != recorded or after[row] == Outcome.INVALID:
                    change = "unreproduced"
                if errors[row]:
                    change = "error"
                yield _Stored(test, change, errors[row] or self._info.show_case(block, row))

    def _scores(self, role: str, cases: Cases) -> Scores:
        results, _ = self._run(role, cases, is_fresh=True)
        return ScoredCases.of(cases, results, list(self._info.requirements)).scores

    def _run(self, role: str, cases: Cases, is_fresh: bool = False) -> tuple[Results, list[str]]:
        policy = self._policies[role]
        results = self._runner.run(self._spec.env, policy, cases)
        evidence = count_evidence(results)
        self._evidence += evidence if is_fresh and role == "new" else crash_rule_evidence(evidence)
        errors = [
            error and f"With the {role} agent, on {self._info.show_case(cases, row)}: {error}"
            for row, error in enumerate(results.errors)
        ]
        self.errors += filter(None, errors)
        return results, errors
