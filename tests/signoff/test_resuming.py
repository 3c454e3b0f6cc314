"""A job that is interrupted and run again ends as a whole one does, with fewer episodes."""

from pathlib import Path

import pytest

import policyfuzz
from policyfuzz_services.rollout import evaluator
from tests.signoff.beam import file, named, option

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("cli", "blank_plots"),
]


@pytest.fixture
def episodes_run(monkeypatch):
    """A function that returns how many episodes evaluators have really run since its last call."""
    sizes, simulate = [], evaluator.Evaluator._simulate

    def simulate_and_count(self, subject, cases, *options):
        sizes.append(len(cases))
        return simulate(self, subject, cases, *options)

    def count():
        total = sum(sizes)
        sizes.clear()
        return total

    monkeypatch.setattr(evaluator.Evaluator, "_simulate", simulate_and_count)
    monkeypatch.setattr(evaluator, "_MAX_BATCH", 50)
    return count


def interrupt(stage, share=0.7):
    def progress(current_stage, current_share):
        if current_stage == stage and current_share >= share:
            raise KeyboardInterrupt

    return progress


def caches():
    return list(Path().glob("*/.episodes-*"))


def estimate(out, **options):
    return policyfuzz.estimate(file(gust=0.1), tests=300, out=out, **options)


def subset_estimate(out, **options):
    beam = file(option("wind", normal=[0, 0.35], range=[-2, 2]))
    return policyfuzz.estimate(beam, tests=2_000, method="subset", out=out, **options)


def importance_estimate(out, **options):
    beam = file(option("wind", normal=[0, 0.35], range=[-2, 2]))
    return policyfuzz.estimate(beam, tests=2_000, out=out, **options)


def envelope(out, **options):
    return policyfuzz.envelope(file(gust=0.1), tests=250, out=out, **options)


def compare(out, **options):
    agents = [named("steady"), named("twin")]
    return policyfuzz.compare(file(gust=0.1), agents, tests=150, out=out, **options)


def regress(out, **options):
    if not Path("c").exists():
        policyfuzz.run(file(gust=0.1), tests=10, strategy="random", out="c")
    return policyfuzz.regress("c", named("twin"), cases=200, trust_code=True, **options)


@pytest.mark.parametrize(
    ("job", "stage", "least_saved"),
    [
        (estimate, "estimating the failure rate", 150),
        pytest.param(subset_estimate, "estimating the failure rate", 1_200, marks=pytest.mark.slow),
        pytest.param(
            importance_estimate, "estimating the failure rate", 1_000, marks=pytest.mark.slow
        ),
        pytest.param(envelope, "finding the limits", 50, marks=pytest.mark.slow),
        (compare, "running the agents on the same cases", 100),
        pytest.param(regress, "running both agents on fresh cases", 100, marks=pytest.mark.slow),
    ],
)
def test_an_interrupted_job_resumes(episodes_run, job, stage, least_saved):
    with pytest.raises(KeyboardInterrupt):
        job("out", progress=interrupt(stage))
    assert caches()
    episodes_run()
    resumed, resumed_episodes = job("out"), episodes_run()
    assert not caches()
    whole = job("whole")
    assert resumed_episodes <= episodes_run() - least_saved
    places = {"folder", "report"}
    assert resumed.model_dump(exclude=places) == whole.model_dump(exclude=places)


@pytest.mark.slow
def test_a_sign_off_that_is_interrupted_in_every_stage_ends_as_a_whole_one(episodes_run):
    whole, whole_episodes = (
        policyfuzz.signoff(file(gust=0.1), tests=800, out="whole"),
        episodes_run(),
    )
    for progress in (
        interrupt("Searching for failures", 0),
        interrupt("confirming the rules on fresh cases", 0),
        interrupt("finding the limits"),
        interrupt("estimating the failure rate"),
    ):
        with pytest.raises(KeyboardInterrupt):
            policyfuzz.signoff("beam.json", tests=800, out="s", progress=progress)
    episodes_run()
    resumed = policyfuzz.signoff("s", trust_code=True)
    assert episodes_run() < resumed.spent["estimate"].episodes < whole_episodes
    assert resumed.campaign.digest == whole.campaign.digest
    for stage in ("envelope", "estimate"):
        first, second = (getattr(result, stage) for result in (resumed, whole))
        assert first.model_dump(exclude={"folder"}) == second.model_dump(exclude={"folder"})
    assert resumed.triage.episodes == whole.triage.episodes
    assert not caches()


@pytest.mark.slow
def test_an_interrupted_estimate_reuses_no_episode_of_other_weights(episodes_run, own_agent):
    options = {"tests": 400, "method": "monte-carlo", "out": "e"}
    with pytest.raises(KeyboardInterrupt):
        policyfuzz.estimate(
            own_agent, progress=interrupt("estimating the failure rate", 1), **options
        )
    assert caches()
    Path("bias.txt").write_text("0.75")
    assert policyfuzz.estimate(own_agent, **options).rate == pytest.approx(0.5, abs=0.08)
    assert Path("e/signoff/estimate.json").is_file()


@pytest.mark.slow
def test_a_regression_reuses_no_stored_case_of_the_users_code(episodes_run):
    """One stored case decides a strict gate, and the code's weights may have changed unseen."""
    policyfuzz.run(file(gust=0.1), tests=300, strategy="random", out="c")
    options = {"cases": 30, "strict": True, "trust_code": True}
    with pytest.raises(KeyboardInterrupt):
        stop = interrupt("running the new agent on stored cases", 0.9)
        policyfuzz.regress("c", named("twin"), progress=stop, **options)
    episodes_run()
    policyfuzz.regress("c", named("twin"), **options)
    assert episodes_run() >= 300


@pytest.mark.slow
def test_a_resumed_sign_off_checks_as_many_episodes_as_its_gate_needs(monkeypatch):
    counts, recheck_count = [], evaluator.recheck_count
    options = {"tests": 800, "at_most": 0.05, "out": "s"}
    with pytest.raises(KeyboardInterrupt):
        stop = interrupt("confirming the rules on fresh cases", 0)
        policyfuzz.signoff(file(gust=0.1), progress=stop, **options)

    def note_count(sensitivity):
        counts.append(recheck_count(sensitivity))
        return counts[-1]

    monkeypatch.setattr(evaluator, "recheck_count", note_count)
    policyfuzz.signoff("beam.json", **options)
    assert min(counts) >= recheck_count(0.05) > recheck_count(None)
