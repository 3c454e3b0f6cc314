"""Users' code runs in worker processes, which are replaced and leave nothing behind."""

import json
import os
import subprocess
import sys
from contextlib import closing, suppress

import numpy as np
import psutil
import pytest

from policyfuzz_services.agent.conversion.convert import function_bundle
from policyfuzz_services.domain.errors import EpisodeError, HangError, SetupError
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.services import Rollout, run_task
from policyfuzz_services.domain.spec import EnvironmentSpec, PolicySpec
from policyfuzz_services.runtime.files import bundled_agents
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.simulation.workers import worker, worker_program
from policyfuzz_services.wiring.embedded import embedded_backends
from policyfuzz_services.wiring.workers import embedded_worker
from tests.support import faulty_environments
from tests.support.fork_server import run_forked
from tests.support.waiting import until

RUN = [sys.executable, "-m", "policyfuzz", "run", "--strategy=random"]
SCRIPT = """
import gymnasium, policyfuzz
from tests.support.faulty_environments import Boat, plain_return, steer

class Breezy(Boat):
    def wind(self):
        return 0.01

gymnasium.register("ByClass-v0", Breezy, max_episode_steps=20)
gymnasium.register("ByName-v0", "__main__:Breezy", max_episode_steps=20)
for out, env in enumerate(["ByClass-v0", "ByName-v0", lambda: gymnasium.make("ByClass-v0")]):
    options = {"crash": "terminated", "strategy": "random", "tests": 3, "out": f"out-{out}"}
    for test in policyfuzz.run(env=env, agent=steer, **options).tests().to_pylist():
        print(test["return"], plain_return(Breezy(), int(test["input"][0])))
"""


@pytest.fixture
def backends(tmp_path):
    with embedded_backends(tmp_path, CodeAccess(trusted=True), workers=1) as backends:
        yield backends


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


def env(name, log=None, step_timeout=60, **arguments):
    arguments |= {"log": str(log)} if log else {}
    return EnvironmentSpec(
        **faulty_environments.spec(name, arguments=arguments, step_timeout=step_timeout)
    )


def run(backends, spec, seeds, **how):
    policy = backends.metrics.put_policy(
        function_bundle(faulty_environments.named("steer")).to_bytes()
    )
    job = Rollout(env=spec, policy=PolicySpec(policy=policy), cases=Cases.of(np.c_[seeds]), **how)
    return run_task(backends.simulation.rollout(job))


def pids(log):
    return [int(word) for word in log.read_text().split()]


def have_ended(log):
    for pid in pids(log):
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def campaign_file(folder, spec):
    document = {
        "env": spec.model_dump(mode="json"),
        "agent": faulty_environments.named("steer"),
        "tests": 4,
    }
    (folder / "campaign.json").write_text(json.dumps(document))
    return folder / "campaign.json"


def test_no_call_makes_the_environment_in_the_caller_s_process(backends, log):
    simulation, spec = backends.simulation, env("Logged", log)
    assert simulation.describe(spec).horizon == 20
    assert simulation.sample(spec, 3, 0).shape == (3, 1)
    assert simulation.examine(spec)
    with closing(simulation.reset(spec, Cases.of(np.c_[[5]]))) as episodes:
        # An open session keeps no rollout waiting, although there is one worker.
        assert run(backends, spec, [5]).returns == pytest.approx(
            [faulty_environments.plain_return(faulty_environments.Boat(), 5)]
        )
        start = episodes.first.states[0, 0]
        assert episodes.step(np.arange(1), np.array([1])).states[0, 0] == pytest.approx(
            start + 0.05
        )
    assert os.getpid() not in pids(log)


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        ("exit", SetupError, "Cannot make the environment .*SystemExit"),
        ("abort", EpisodeError, r"being made.*killed its process \(exit status 0\)"),
        ("hang", HangError, "hung while it was being made, for 1 s"),
    ],
)
def test_a_constructor_that_never_returns_is_an_error(
    backends, log, monkeypatch, act, error, message
):
    backends.simulation.describe(env("Boat"))
    monkeypatch.setattr(worker, "_MIN_MAKING_SECONDS", 1 if act == "hang" else 60)
    with pytest.raises(error, match=message):
        backends.simulation.describe(env("Logged", log, step_timeout=0.1, act=act))


@pytest.mark.slow
def test_an_environment_s_threads_and_native_prints_do_not_reach_the_command(tmp_path, log):
    file = campaign_file(tmp_path, env("Logged", log, act="linger"))
    ran = run_forked([*RUN, file, "--json", f"--out={tmp_path / 'out'}"], timeout=300)
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout)["tests"] == 4
    assert "the simulator greets you" in ran.stderr


def test_a_worker_imports_no_library_that_its_episodes_may_not_need(tmp_path):
    program = (
        "import pathlib, sys\n"
        f"import {worker_program.__name__}\n"
        f"from {embedded_worker.__module__} import embedded_worker\n"
        f"from {CodeAccess.__module__} import CodeAccess\n"
        "embedded_worker(pathlib.Path(), CodeAccess())\n"
        "print(*sys.modules)"
    )
    command = [sys.executable, "-c", program]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    heavy = {"grpc", "gymnasium", "mujoco", "numba", "pyarrow", "scipy", "torch"}
    assert not {*heavy, "policyfuzz_services.jobs"} & set(ran.stdout.split())


def test_a_worker_s_descendants_end_with_it(tmp_path, log):
    with embedded_backends(tmp_path, CodeAccess(trusted=True), workers=1) as backends:
        run(backends, env("Launching", log), [0])
        assert all(map(psutil.pid_exists, pids(log)))
    until(lambda: have_ended(log))


@pytest.mark.slow
def test_a_worker_that_hangs_in_native_code_ends_when_its_parent_is_killed(tmp_path, log):
    file = campaign_file(tmp_path, env("Launching", log, hangs=True))
    with subprocess.Popen([*RUN, file, f"--out={tmp_path / 'out'}"]) as parent:
        try:
            until(lambda: log.exists() and log.read_text().endswith("\n"))
            assert not have_ended(log)
        finally:
            parent.kill()
    until(lambda: have_ended(log))


def test_only_the_case_that_breaks_a_process_is_blamed(backends):
    results = run(backends, env("Poisoning"), range(8))
    assert [bool(error) for error in results.errors] == [seed == 3 for seed in range(8)]
    expected = [
        faulty_environments.plain_return(faulty_environments.Boat(), seed)
        for seed in range(8)
        if seed != 3
    ]
    assert np.delete(results.returns, 3).tolist() == pytest.approx(expected)


def test_a_rollout_can_stop_at_the_first_error_that_recurs(backends):
    with pytest.raises(EpisodeError, match=r"^On seed=3:"):
        run(backends, env("Poisoning"), [3] * 30, stop_on_error=True)


def test_a_simulation_that_blows_up_costs_no_process(backends, monkeypatch):
    push = {"it": {"kind": "push", "force_x": {"range": [1e14, 2e14]}, "at": 3}}
    spec = EnvironmentSpec(name="quadruped", robot={"command": {}}, disturbances=push)
    policy = backends.metrics.put_policy(bundled_agents()["quadruped-ppo"].read_bytes())
    backends.simulation.describe(spec)
    monkeypatch.setattr(worker.Worker, "restart", lambda _: pytest.fail("It was replaced."))
    job = Rollout(env=spec, policy=PolicySpec(policy=policy), cases=Cases.of(np.full((9, 1), 1e14)))
    assert all(run_task(backends.simulation.rollout(job)).errors)
    # The next call would replace a worker that had been ended.
    assert backends.simulation.examine(spec) == []


@pytest.mark.slow
def test_a_worker_is_replaced_if_it_keeps_growing_and_only_then(backends, log):
    for name, processes in (("Logged", 1), ("Leaking", 2)):
        log.write_text("")
        for seed in range(5):
            run(backends, env(name, log), [seed])
        assert len(set(pids(log))) == processes


@pytest.mark.slow
def test_ids_that_a_script_registers_work_in_the_workers(tmp_path, request):
    (tmp_path / "script.py").write_text(
        f"import sys; sys.path.insert(0, {str(request.config.rootpath)!r})\n{SCRIPT}"
    )
    ran = run_forked([sys.executable, "-m", "script"], cwd=tmp_path)
    pairs = [line.split() for line in ran.stdout.splitlines()]
    assert len(pairs) == 9, ran.stderr
    assert all(float(actual) == pytest.approx(float(expected)) for actual, expected in pairs)


MODULE = """
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

class Pole(CartPoleEnv):
    def __init__(self, force=10):
        super().__init__()
        self.force_mag = force

gymnasium.register("Pole-v0", entry_point="poles:Pole", max_episode_steps=30)
"""
CHANGING = """
import gymnasium, policyfuzz, poles
from gymnasium.envs.registration import WrapperSpec

def failures(env):
    try:
        return policyfuzz.estimate(
            env=env, agent=lambda seen: int(seen[2] + seen[3] > 0), crash="terminated", tests=8,
            force=True,
        ).failures
    except policyfuzz.SetupError as error:
        return error

class Mirrored(gymnasium.ActionWrapper):
    def action(self, action):
        return 1 - action

class Logged(poles.Pole):
    log = open("log.txt", "w")

print(failures("Pole-v0"))
gymnasium.spec("Pole-v0").kwargs["force"] = -10
print(failures("Pole-v0"), failures("poles:Pole-v0"))
wrappers = (WrapperSpec("Mirrored", "__main__:Mirrored", {}),)
gymnasium.register("Back-v0", "poles:Pole", max_episode_steps=30, additional_wrappers=wrappers)
print(failures("Back-v0"))
gymnasium.register("CartPole-v1", Logged, max_episode_steps=30)
print(failures("CartPole-v1"))
"""


@pytest.mark.slow
def test_what_a_script_changes_in_an_id_holds_in_the_workers(tmp_path):
    (tmp_path / "poles.py").write_text(MODULE)
    (tmp_path / "script.py").write_text(CHANGING)
    ran = run_forked([sys.executable, "-m", "script"], cwd=tmp_path)
    *counts, refusal = ran.stdout.splitlines()
    assert counts == ["0", "8 8", "8"], ran.stderr
    assert "'CartPole-v1' cannot be sent to the workers" in refusal
