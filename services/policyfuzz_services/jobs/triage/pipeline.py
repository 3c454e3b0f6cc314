"""Groups the crashes into modes, then explains each, reruns it with noise and shrinks it."""

from collections.abc import Callable

import numpy as np
import pyarrow.compute as pc
from threadpoolctl import threadpool_limits

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import EpisodeError, PolicyfuzzError
from policyfuzz_services.domain.jobs.triage import (
    Example,
    Mode,
    Share,
    Trait,
    Triage,
    TriageOptions,
    Trigger,
)
from policyfuzz_services.domain.margins import broken_names
from policyfuzz_services.domain.observation_names import observation_names
from policyfuzz_services.domain.records import Cases, Results, Verdict
from policyfuzz_services.domain.rules import Rule
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.plots import plot_case
from policyfuzz_services.jobs.triage import shrinking
from policyfuzz_services.jobs.triage.crash_sample import gather
from policyfuzz_services.jobs.triage.episode_runner import EpisodeRunner, affordable
from policyfuzz_services.jobs.triage.features import EndingFeatures
from policyfuzz_services.jobs.triage.holdout import FreshCases, Judged, judge
from policyfuzz_services.jobs.triage.rule_search import find_rule
from policyfuzz_services.metrics.analysis.crashes import CampaignLog
from policyfuzz_services.metrics.store.directory import IS_CRASH, IS_PASS, CampaignDirectory
from policyfuzz_services.metrics.store.job_results import picture_name
from policyfuzz_services.metrics.store.samples import sample_cases, sample_rows
from policyfuzz_services.reporting import triage_pictures
from policyfuzz_services.reporting.phrases import counted
from policyfuzz_services.rollout.stages.action_noise import default_noise

_IS_OTHER = IS_PASS | (IS_CRASH & (pc.field("verdict") == "unconfirmed"))
_MOST_OTHERS = 50_000


# These matrices are small: more threads only wait for each other, and may change the rounding.
@threadpool_limits.wrap(limits=1)  # type: ignore[untyped-decorator]
def diagnose(
    directory: CampaignDirectory,
    log: CampaignLog,
    episode_runner: EpisodeRunner,
    options: TriageOptions,
    context: JobContext,
) -> tuple[Triage, dict[str, bytes]]:
    """For a campaign with crashes. Returns the triage, and its pictures by name."""
    diagnosis = _Diagnosis(directory, log, episode_runner, options, context)
    modes = []
    for label in range(diagnosis.count):
        context.progress(f"examining {counted(diagnosis.count, 'mode')}", label / diagnosis.count)
        modes.append(diagnosis.mode(label))
    modes.sort(key=lambda m: (m.rate * m.sturdiness.rate, m.rate, m.distinct_crashes), reverse=True)
    cautions = [*dict.fromkeys(diagnosis.cautions), *_about_errors(episode_runner)]
    triage = Triage(
        tests=log.summary.tests,
        unique_crashes=len(log.crashes),
        noise=diagnosis.noise,
        grouped=len(diagnosis.evidence),
        base=diagnosis.base.crashes,
        nominal=diagnosis.space.show(diagnosis.nominal) if diagnosis.space.mutable.any() else "",
        episodes=episode_runner.episodes,
        errors=len(episode_runner.errors),
        remarks=cautions + diagnosis.information,
        cautions=cautions,
        modes=[mode.replace(number=number) for number, mode in enumerate(modes, 1)],
    )
    return triage, diagnosis.pictures


def _about_errors(episode_runner: EpisodeRunner) -> list[str]:
    count = counted(len(episode_runner.errors), "episode")
    return [
        f"{count} ended in an error, and no rate counts them. {e}"
        for e in episode_runner.errors[:1]
    ]


class _Diagnosis:
    def __init__(
        self,
        directory: CampaignDirectory,
        log: CampaignLog,
        episode_runner: EpisodeRunner,
        options: TriageOptions,
        context: JobContext,
    ) -> None:
        info = directory.manifest.environment
        self.space = info.input_space
        self.cautions: list[str] = []
        self.information: list[str] = []
        self.pictures: dict[str, bytes] = {}
        self._episode_runner, self._reruns = episode_runner, options.reruns
        self.noise = options.noise or default_noise(info.spaces.action)
        self._cases = options.cases or affordable(info, 10, 10, 2_000)
        self._fresh = FreshCases(episode_runner, options.seed)

        context.progress(f"grouping {counted(len(log.crashes), 'crash')}")
        ordinary = self._fresh.ordinary(self._portion(5, 5, 200))
        self.evidence = gather(directory, log.crashes, episode_runner)
        if not (len(ordinary) and len(self.evidence)):
            cause = "No random case ran to its end" if len(self.evidence) else "No crash recurs"
            advice = (
                episode_runner.errors[0]
                if episode_runner.errors
                else "Has the environment changed?"
            )
            raise EpisodeError(f"{cause}, so there is nothing to compare. {advice}")
        self._endings = EndingFeatures(self.evidence.windows, ordinary)
        self.count = int(self._endings.modes.max()) + 1

        most = min(_MOST_OTHERS, limits.BATCH_BYTES // (8 * self.space.dim))
        others = sample_cases(directory, _IS_OTHER, most).inputs
        random = self._fresh.draw(2 * self._cases)
        different = len(np.unique(random.hashes()))
        if 2 * different < len(random):
            self.cautions.append(
                f"The {len(random):,} fresh cases are repeats of {different:,}, so the rates say "
                "nothing of other environment seeds; for those, run with --env-seed vary."
            )
        crashing = self.evidence.cases.inputs
        self._tested = np.vstack([crashing, others])
        self.nominal = shrinking.nominal_input(self.space, random.inputs, crashing, others)
        for column, value in shrinking.stated_nominal(self.space, options.nominal).items():
            self.nominal[column] = value
        with context.counting("measuring the base rate", len(random)):
            self.base = self._judge(random)

    def mode(self, label: int) -> Mode:
        own = self._endings.modes == label
        members, base = self.evidence[own], self.base.ending_in(label)
        trigger, rate = None, base.rate
        if rule := self._rule(own):
            trigger, rate = self._trigger(rule, label, members.cases)
        # Repeats of one trajectory would say the same again.
        rerun_rows = np.flatnonzero(own & self.evidence.distinct if members.distinct.any() else own)
        rerun_rows = rerun_rows[
            sample_rows(self.evidence.cases.ids[rerun_rows], self._portion(25, 2, 50))
        ]
        cases = self.evidence.cases[rerun_rows]
        reruns = [
            self._episode_runner.run(cases, action_noise=self.noise, rerun=n + 1)
            for n in range(self._reruns)
        ]
        recurrences = np.sum([results.crashed for results in reruns], axis=0)

        outside = ~rule.holds(cases.inputs, self.space) if rule else np.zeros(len(cases))
        best = np.lexsort((self._endings.oddness(label, rerun_rows), -recurrences, outside))[0]
        example, results = self._example(
            cases[best : best + 1], label, None if outside[best] else rule
        )
        return Mode(
            number=0,
            unique_crashes=round(members.weights.sum()),
            distinct_crashes=round(members.weights[members.distinct].sum()),
            steps=int(np.median(members.steps)),
            traits=self._traits(label),
            trigger=trigger,
            base=base,
            rate=rate,
            sturdiness=Share(count=recurrences.sum(), of=sum(r.complete.sum() for r in reruns)),
            example=example,
            picture=self._picture(example, results, label),
            plot=self._plot(example) if results.crashed[0] else "",
            tests=members.cases.ids.tolist(),
        )

    def _traits(self, label: int) -> list[Trait]:
        runner = self._episode_runner
        names = observation_names(runner.env, runner.manifest.environment)
        return [trait.replace(name=names[trait.index]) for trait in self._endings.traits(label)]

    def _plot(self, example: Example) -> str:
        manifest = self._episode_runner.manifest
        if not manifest.environment.recorded_signals:
            return ""
        data = plot_case(manifest, example.cases, self._episode_runner.runner)
        self.pictures[name := picture_name(data, ".png")] = data
        return name

    def _portion(self, divisor: int, least: int, most: int) -> int:
        return int(np.clip(self._cases // divisor, least, most))

    def _judge(self, cases: Cases) -> Judged:
        return judge(cases, self._episode_runner, self._endings)

    def _rule(self, own: Array) -> Rule | None:
        hits = np.pad(own, (0, len(self._tested) - len(own)))
        weight = 1.0
        if self._episode_runner.manifest.spec.vary_env_seed:
            # Mutants share a seed, and it may be the seed that makes a whole family crash.
            weight = len(np.unique(self.evidence.cases.env_seeds[own])) / own.sum()
        return find_rule(self.space, self._tested, hits, weight)

    def _trigger(self, rule: Rule, label: int, members: Cases) -> tuple[Trigger, float]:
        """Also returns the mode's rate, for which the rule's cases add to the random ones."""
        inside = rule.holds(self.base.inputs, self.space)
        cases, breadth = self._fresh.within(rule, self._cases)
        more = cases[: max(0, self._cases - inside.sum())]
        judged = Judged.concatenate([self.base[inside], *map(self._judge, filter(len, [more]))])
        trigger = Trigger(
            text=str(rule),
            rule=rule,
            covers=Share(count=rule.holds(members.inputs, self.space).sum(), of=len(members)),
            breadth=breadth,
            crashes=judged.crashes,
            same_mode=judged.ending_in(label),
        )
        elsewhere = self.base[~inside].ending_in(label).rate
        return trigger, breadth.rate * trigger.same_mode.rate + (1 - breadth.rate) * elsewhere

    def _example(self, case: Cases, label: int, rule: Rule | None) -> tuple[Example, Results]:
        start, env_seed = case.inputs[0], int(case.env_seeds[0])
        fails = self._fails_alike(env_seed, label, rule)
        # A time or a command has no neutral value to shrink toward.
        nominal = np.where(np.isnan(self.nominal), start, self.nominal)
        shrunk = shrinking.shrink(self.space, start, nominal, fails, self._portion(4, 8, 300))
        requirements = self._episode_runner.manifest.environment.requirements
        results = self._episode_runner.test(Cases.of(shrunk[None], env_seed))
        if not results.crashed[0]:
            self.cautions.append(f"The example from test {case.ids[0]} did not crash once more.")
        differing = (shrunk != nominal) & self.space.mutable
        example = Example(
            test=case.ids[0],
            input=shrunk.tolist(),
            env_seed=env_seed,
            text=self._episode_runner.manifest.environment.show_case(
                Cases.of(shrunk[None], env_seed), 0
            ),
            off_nominal_before=np.sum((start != nominal) & self.space.mutable),
            off_nominal=[self.space.coordinates[i].name for i in np.flatnonzero(differing)],
            verdict=Verdict(results.verdicts[0]).name.lower(),
            steps=results.steps[0],
            trajectory_hash=f"{results.trajectory_hashes[0]:016x}",
            broken=broken_names(requirements, results.extras, 1)[0],
        )
        return example, results

    def _fails_alike(self, env_seed: int, mode: int, rule: Rule | None) -> Callable[[Array], Array]:
        def fails(inputs: Array) -> Array:
            marks = rule.holds(inputs, self.space) if rule else np.ones(len(inputs), dtype=bool)
            if marks.any():
                marks[marks.copy()] = self._judge(Cases.of(inputs[marks], env_seed)).modes == mode
            return marks

        return fails

    def _picture(self, example: Example, results: Results, label: int) -> str:
        data, suffix = b"", ".gif"
        # What could not be filmed once is not tried again.
        if results.crashed[0] and results.trajectories is not None and not self.information:
            try:
                film, actions = (
                    self._episode_runner.runner.simulation.film,
                    results.trajectories.actions[1:],
                )
                footage = film(
                    self._episode_runner.env, example.cases, actions, triage_pictures.SHOTS
                )
                data = triage_pictures.clip(footage)
            except PolicyfuzzError as error:
                self.information.append(f"Plots stand in for clips. {error}")
        if not data:
            own, traits = self._endings.modes == label, self._traits(label)
            data, suffix = triage_pictures.plot(self._endings.windows, own, traits), ".png"
        name = picture_name(data, suffix)
        self.pictures[name] = data
        return name
