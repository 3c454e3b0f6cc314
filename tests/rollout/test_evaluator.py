"""The evaluator's errors, and what its cache may and may not reuse."""

from dataclasses import replace

import numpy as np
import pytest

from policyfuzz_services.campaign.backends import Backends
from policyfuzz_services.campaign.resolve import resolve
from policyfuzz_services.domain.errors import EpisodeError
from policyfuzz_services.domain.records import Cases, Needs, Outcome, Verdict
from policyfuzz_services.domain.spec import CampaignSpec
from policyfuzz_services.rollout import episode_cache
from policyfuzz_services.rollout.episode_cache import EpisodeCache, claim_cache
from policyfuzz_services.rollout.evaluator import Evaluator
from policyfuzz_services.rollout.runner import Runner
from policyfuzz_services.runtime import identity
from policyfuzz_services.runtime.user_code import CodeAccess
from tests.support import toys
from tests.support.services import toy

RECHECKED = 16
# `bold` falls from beyond 0.75, and the first 16 cases lie below 0.4.
CASES = Cases.of(np.linspace(0, 1, 41)[:, None])


class CountingEvaluator(Evaluator):
    """Counts the episodes that really run, with those that check the cache."""

    episodes_run = 0

    def _simulate(self, subject, cases, *options):
        self.episodes_run += len(cases)
        return super()._simulate(subject, cases, *options)


@pytest.fixture(scope="module")
def manifest(local):
    spec = CampaignSpec(env=toys.line(), agent=toy(local, "bold"), validator=toy(local, "timid"))
    services = {name: getattr(local, name) for name in ("simulation", "validation", "fuzzer")}
    return resolve(spec, Backends(**services, metrics=local.metrics, workers=1))


@pytest.fixture
def attempt(local, manifest, tmp_path):
    """Makes the evaluator of another attempt at a job, with the cache in one folder."""
    with Runner(local.simulation, 1) as runner:

        def make(manifest=manifest, code=None, **options):
            cache = EpisodeCache(tmp_path / "cache", code or CodeAccess(trusted=True))
            return CountingEvaluator(
                manifest, runner, validation=local.validation, cache=cache, **options
            )

        yield make


def with_env(manifest, **changes):
    return manifest.replace(spec=manifest.spec.replace(env=manifest.spec.env.replace(**changes)))


def unrepeatable(manifest):
    return manifest.replace(environment=manifest.environment.replace(repeatable=False))


def stored_files(tmp_path):
    return sorted(tmp_path.glob("cache/*/*.npz"))


def assert_equal(first, second):
    np.testing.assert_equal(
        replace(first, trajectories=None).columns(), replace(second, trajectories=None).columns()
    )
    if first.trajectories is not None or second.trajectories is not None:
        np.testing.assert_equal(first.trajectories.columns(), second.trajectories.columns())


def test_a_later_attempt_gets_whole_results_and_runs_only_a_few_to_check_them(attempt):
    options = {"needs": Needs(trajectories="crashes", descriptors=True), "validate": True}
    first = attempt().run(CASES, **options)
    assert set(first.verdicts[first.crashed]) == {Verdict.VALID}
    later = attempt()
    assert_equal(first, later.run(CASES, **options))
    assert (later.episodes, later.episodes_run) == (len(CASES), RECHECKED)


def test_no_cases_give_no_results(attempt):
    assert len(attempt().run(CASES[:0])) == 0


@pytest.mark.parametrize(
    "options",
    [{"rerun": 1}, {"action_noise": 0.1}, {"needs": Needs(trajectories="all")}, {"validate": True}],
)
def test_other_options_run_anew(attempt, options):
    attempt().run(CASES)
    (later := attempt()).run(CASES, **options)
    assert later.episodes_run >= len(CASES)


def test_other_cases_policies_and_environments_run_anew(attempt, manifest, local):
    attempt().run(CASES)
    (later := attempt()).run(replace(CASES, env_seeds=CASES.env_seeds + 1))
    assert later.episodes_run == RECHECKED + len(CASES)
    (later := attempt()).run(CASES, policy=toy(local, "timid"))
    assert later.episodes_run == len(CASES)
    (later := attempt(with_env(manifest, arguments={"speed": 0.05}))).run(CASES)
    assert later.episodes_run == len(CASES)


def test_other_library_versions_run_anew(attempt, monkeypatch):
    attempt().run(CASES)
    versions = identity.library_versions()
    monkeypatch.setattr(identity, "library_versions", lambda: versions | {"numpy": "0.1"})
    (later := attempt()).run(CASES)
    assert later.episodes_run == len(CASES)


@pytest.mark.parametrize("role", ["agent", "validator"])
def test_other_code_of_the_user_runs_anew_even_if_the_episodes_are_alike(
    attempt, manifest, tmp_path, role
):
    (source := tmp_path / "own_policy.py").write_text("GAIN = 1\n")
    policy = getattr(manifest.spec, role).replace(source=f"{source}:act")
    manifest = manifest.replace(spec=manifest.spec.replace(**{role: policy}))
    attempt(manifest).run(CASES, validate=True)
    source.write_text("GAIN = 2\n")
    (later := attempt(manifest)).run(CASES, validate=True)
    assert later.episodes_run == len(CASES)


def shift_starts_above(least, monkeypatch):
    """Changes some episodes in a way that no hash shows, as a file of weights can."""
    step = toys.Line.step

    def shifted(self, action):
        self.drift = -0.05 if self.state[0] > least else 0.0
        return step(self, action)

    monkeypatch.setattr(toys.Line, "step", shifted)


def test_a_change_that_no_hash_covers_empties_the_cache_and_its_checkpoints(attempt, monkeypatch):
    first = attempt()
    assert first.run(CASES).crashed.any()
    (folder := first.checkpoint_folder("learner")).mkdir()
    assert attempt().checkpoint_folder("learner") == folder and folder.exists()
    shift_starts_above(0, monkeypatch)
    later = attempt()
    assert not later.checkpoint_folder("learner").exists()
    assert not later.run(CASES).crashed.any()


def test_a_gate_checks_enough_episodes_to_notice_a_change_that_would_turn_it(attempt, monkeypatch):
    assert attempt().run(CASES).crashed.any()
    shift_starts_above(0.7, monkeypatch)
    assert not attempt(sensitivity=0.1).run(CASES).crashed.any()


def test_checkpoints_with_no_episodes_to_vouch_for_them_are_dropped(attempt):
    attempt().checkpoint_folder("learner").mkdir(parents=True)
    assert not attempt().checkpoint_folder("learner").exists()


def test_a_repeated_request_runs_again_and_so_shows_unrepeatable_episodes(attempt, manifest):
    evaluator = attempt(with_env(manifest, arguments={"fault": "unseeded"}))
    first, second = evaluator.run(CASES), evaluator.run(CASES)
    assert (first.trajectory_hashes != second.trajectory_hashes).all()


def test_a_simulator_that_does_not_repeat_resumes_with_each_episode_once(attempt, local):
    spec = CampaignSpec(env="mountain-car", agent=local.bundled("mountain-car-dqn"))
    services = {name: getattr(local, name) for name in ("simulation", "validation", "fuzzer")}
    manifest = unrepeatable(resolve(spec, Backends(**services, metrics=local.metrics, workers=1)))
    cases = (first := attempt(manifest)).draw_sample_block(5, 0)
    first.run(cases)
    (later := attempt(manifest)).run(cases)
    assert later.episodes_run == 0
    later.run(cases)
    assert later.episodes_run == 5


def test_nothing_is_stored_that_could_not_be_checked_or_must_really_run(
    attempt, manifest, tmp_path
):
    attempt(unrepeatable(manifest)).run(CASES)
    attempt().run(CASES, cached=False)
    stopped = attempt().run(CASES, needs=Needs(pause_step=1), judge=lambda rows: rows.ids == 0)
    assert stopped.outcomes[0] == Outcome.STOPPED
    assert not stored_files(tmp_path)


def test_an_error_is_raised_or_listed_and_never_stored(attempt, manifest, tmp_path):
    manifest = with_env(manifest, arguments={"fault": "raise"})
    cases = Cases.of(np.array([[0.1], [0.31]]))
    with pytest.raises(EpisodeError, match=r"0\.31.*gearbox"):
        attempt(manifest).run(cases)
    evaluator = attempt(manifest, keep_errors=True)
    assert evaluator.run(cases).outcomes.tolist() == [Outcome.PASS, Outcome.ERROR]
    assert len(evaluator.errors) == 1 and "gearbox" in evaluator.errors[0]
    assert not stored_files(tmp_path)


def test_a_file_that_is_torn_or_damaged_anywhere_gives_no_wrong_result(attempt, tmp_path):
    cases = CASES[-2:]
    expected = attempt().run(cases)
    (file,) = stored_files(tmp_path)
    whole = file.read_bytes()
    for place in range(0, len(whole), 211):
        flipped = bytes([whole[place] ^ 0x11])
        for damaged in (whole[:place], whole[:place] + flipped + whole[place + 1 :]):
            file.write_bytes(damaged)
            assert_equal(expected, attempt().run(cases))


def test_a_cache_that_cannot_be_written_stops_no_job(attempt, tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert attempt().run(CASES).crashed.any()


def test_a_full_cache_drops_other_subjects_and_keeps_the_first_batches(
    attempt, local, tmp_path, monkeypatch
):
    attempt().run(CASES, policy=toy(local, "timid"))
    (of_other_policy,) = stored_files(tmp_path)
    monkeypatch.setattr(episode_cache, "MAX_BYTES", limit := 5 * of_other_policy.stat().st_size)
    first = attempt()
    for rerun in range(8):
        first.run(CASES, rerun=rerun)
    files = stored_files(tmp_path)
    assert of_other_policy not in files and sum(file.stat().st_size for file in files) <= limit
    (later := attempt()).run(CASES)
    assert later.episodes_run == RECHECKED


def test_a_cache_belongs_to_one_job_and_outlasts_only_an_attempt_that_left_something(tmp_path):
    folder, code = tmp_path / "cache", CodeAccess()
    with pytest.raises(KeyboardInterrupt), claim_cache(folder, code):
        raise KeyboardInterrupt
    assert not folder.exists()
    with pytest.raises(KeyboardInterrupt), claim_cache(folder, code):
        (folder / "subject").mkdir()
        raise KeyboardInterrupt
    with claim_cache(folder, code) as first:
        with claim_cache(folder, code) as second:
            assert first and second is None
        assert (folder / "subject").exists()
    assert not folder.exists()


def test_a_job_runs_where_its_cache_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with claim_cache(tmp_path / "file" / "cache", CodeAccess()) as cache:
        assert cache


def test_a_shared_sample_reaches_a_later_stage_of_any_attempt(attempt, manifest):
    first = attempt()
    assert first.shared_sample() is None
    first.share_sample(CASES, results := first.run(CASES, validate=True))
    without_validator = manifest.replace(spec=manifest.spec.replace(validator=None))
    for evaluator in (first, attempt(without_validator)):
        assert_equal(results, evaluator.shared_sample()[1])
    assert attempt(with_env(manifest, horizon=4)).shared_sample() is None


def test_a_cache_that_fails_its_check_is_unused_even_if_it_cannot_be_removed(attempt, monkeypatch):
    attempt().run(CASES)
    monkeypatch.setattr(episode_cache.shutil, "rmtree", lambda *_, **__: None)
    monkeypatch.setattr(Evaluator, "_batches_repeat", lambda *_: False)
    (later := attempt()).run(CASES)
    assert later.episodes_run == len(CASES)
