"""What is done alike to plain processes and to containers."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import policyfuzz
from tests.support.waiting import until

# Episodes are short, since with the agent service each step is a call between processes.
# They start just below the flag,
# where the PPO often turns back and the DQN drives on.
SEARCH = {
    "env": {
        "name": "mountain-car",
        "horizon": 25,
        "inputs": {"position": {"range": [0.35, 0.45]}, "velocity": {"range": [0.005, 0.025]}},
    },
    "agent": "mountain-car-ppo",
    "validator": "mountain-car-dqn",
    "strategy": "mdpfuzz",
    "seed": 5,
    "batch_size": 100,
    "lag": 3,
    "initial_size": 100,
}
# No episode reaches the flag in ten steps, so each is cheap and leaves a trajectory to store.
BRIEF = {
    "env": "mountain-car",
    "horizon": 10,
    "validator": "none",
    "strategy": "random",
    "force": True,
    "tests": 4_000,
    "batch_size": 2_000,
}
LOADED = ("slopes", "Steeper=slopes:make_steeper")
CLIENTS = 8
# Keeping the results of 32 brief campaigns would take over 40 MiB.
LEVEL_MEGABYTES = 25


class Endless:
    """A campaign that cannot end by itself, so that every fault strikes in its middle.

    A campaign is a prefix of a longer one, so it can be compared wherever it is cancelled.
    """

    def __init__(self, server, name):
        self.server, self.name = server, name
        self.latest = server.submit(name=name, tests=10**9, **SEARCH)
        # One watch lasts through all the faults.
        self._watch = Future()
        threading.Thread(target=self._follow, daemon=True).start()

    def goes_on(self):
        """Waits for more tests and verdicts than were in flight, which takes every service."""
        tests = self.latest.tests + SEARCH["lag"] * SEARCH["batch_size"]
        valid = self._until(lambda: self.latest.tests > tests).valid
        self._until(lambda: self.latest.valid > valid)

    def cancel(self):
        summary = self.server.cancel(self.name)
        assert (summary.status, summary.reason, summary.errors) == ("interrupted", "cancelled", 0)
        assert self._watch.result(timeout=300) == summary
        return summary

    def _follow(self):
        try:
            last = self.server.watch(self.name, lambda summary: setattr(self, "latest", summary))
            self._watch.set_result(last)
        except Exception as error:
            self._watch.set_exception(error)

    def _until(self, condition):
        until(lambda: self._watch.done() or condition())
        assert not self._watch.done(), self._watch.result()
        return self.latest


def assert_as_embedded(server, campaign, folder, **options):
    """Downloads a campaign, and compares it with an undisturbed run of as many tests."""
    copy = server.download(campaign, folder / f"{campaign}-served")
    tests = copy.summary.tests
    embedded = policyfuzz.run(out=folder / f"{campaign}-embedded", **options | {"tests": tests})
    assert copy.summary.digest == embedded.summary.digest
    assert copy.tests()["id"].to_pylist() == list(range(tests))
    assert copy.tests().drop_columns("seconds") == embedded.tests().drop_columns("seconds")


def assert_own_environments_run(server, folder):
    """Those of `LOADED` give the tests that their code gives embedded."""
    file = Path(__file__).parent / "own_environments/slopes.py"
    options = {"agent": "mountain-car-ppo", "crash": "truncated", "horizon": 125, "tests": 60}
    digests = set()
    for name, code in (("Steep-v0", "Steep"), ("Steeper", "make_steeper")):
        served = server.watch(server.submit(name=name, env=name, force=True, **options).id)
        here = policyfuzz.run(out=folder / code, env=f"{file}:{code}", force=True, **options)
        assert (served.digest, served.errors) == (here.summary.digest, 0)
        assert served.crashes
        digests.add(served.digest)
    assert len(digests) == 2


def run_clients(address, rounds):
    """Has eight clients submit and watch at the same moment, and returns the last summaries."""
    together = threading.Barrier(CLIENTS)

    def client(seed):
        with policyfuzz.Server(address) as server:
            together.wait()
            return [server.watch(server.submit(seed=seed, **BRIEF).id) for _ in range(rounds)]

    with ThreadPoolExecutor(CLIENTS) as clients:
        by_client = list(clients.map(client, range(CLIENTS)))
    for summaries in by_client:
        assert {(s.status, s.tests) for s in summaries} == {("finished", BRIEF["tests"])}
        assert len({s.digest for s in summaries}) == 1
    assert len({summaries[0].digest for summaries in by_client}) == CLIENTS
    return [summary for summaries in by_client for summary in summaries]
