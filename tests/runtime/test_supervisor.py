"""The supervisor, with runs that do nothing but wait to be told how to end."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from policyfuzz_services.domain.errors import (
    InfrastructureError,
    LimitError,
    SetupError,
    UnavailableError,
)
from policyfuzz_services.jobs.summary import JobSummary
from policyfuzz_services.runtime import supervisor as module
from policyfuzz_services.runtime.supervisor import Run, Supervisor, was_cut_off

GIVE_UP_SECONDS = 300


class Store(dict):
    """Summaries by id. While `is_full`, it stores nothing."""

    is_full = False

    def save(self, summary):
        if self.is_full:
            raise InfrastructureError("The disk is full.")
        self[summary.id] = summary


class WaitingRun(Run):
    """Runs until `outcomes` gets an exception to raise, or None to finish."""

    def __init__(self, name, store):
        super().__init__(JobSummary(id=name, kind="wait", status="queued"))
        self.store, self.started, self.outcomes = store, threading.Event(), queue.SimpleQueue()

    def create(self, _previous=None):
        self.store.save(self.summary)
        return self

    def execute(self):
        self.summary = self.summary.replace(status="running")
        self.started.set()
        if error := self.outcomes.get(timeout=GIVE_UP_SECONDS):
            raise error
        self.store_ending("finished", "", None)

    def request_stop(self, reason):
        super().request_stop(reason)
        self.outcomes.put(InfrastructureError("Killed."))

    def store_ending(self, status, reason, error):
        ending = self.summary.replace(status=status, reason=reason, error=str(error or ""))
        try:
            self.store.save(ending)
        finally:
            self.summary = ending

    def describe_ending(self):
        return self.summary.status


@pytest.fixture
def store():
    return Store()


@pytest.fixture
def supervisor(store):
    with closing(Supervisor("job", 1, store.__getitem__)) as supervisor:
        yield supervisor


@pytest.fixture
def submit(supervisor, store):
    def submit(name):
        run = WaitingRun(name, store)
        assert supervisor.submit(run.create).status == "queued"
        return run

    return submit


def wait_for_start(run):
    assert run.started.wait(GIVE_UP_SECONDS)
    return run


def end(supervisor, run, error=None):
    run.outcomes.put(error)
    *earlier, last = supervisor.watch(run.summary.id)
    assert all(summary.active for summary in earlier)
    return last


def test_runs_beyond_the_limit_wait_and_start_in_the_order_of_arrival(supervisor, submit):
    first, second, third = map(submit, "abc")
    wait_for_start(first)
    assert (supervisor.count("running"), supervisor.count("queued")) == (1, 2)
    assert end(supervisor, first).status == "finished"
    wait_for_start(second)
    assert not third.started.is_set()


def test_a_watch_begins_with_the_present_summary_and_ends_with_the_stored_one(
    supervisor, submit, store
):
    run = wait_for_start(submit("a"))
    watch = supervisor.watch("a")
    assert next(watch).status == "running"
    assert supervisor.refresh(store["a"]).status == "running" != store["a"].status
    run.outcomes.put(None)
    assert list(watch)[-1] == store["a"]
    assert list(supervisor.watch("a")) == [store["a"]]


@pytest.mark.parametrize(
    ("error", "reason", "words"),
    [
        (SetupError("No such key."), "setup", "No such key."),
        (InfrastructureError("No memory."), "failure", "No memory."),
        (ZeroDivisionError("oops"), "failure", "ZeroDivisionError"),
    ],
)
def test_an_exception_is_stored_as_a_failure(supervisor, submit, store, error, reason, words):
    failed = end(supervisor, submit("a"), error)
    assert (failed.status, failed.reason, store["a"]) == ("failed", reason, failed)
    assert words in failed.error


def test_a_waiting_run_is_cancelled_without_a_turn_and_a_running_one_stops(
    supervisor, submit, store
):
    running, waiting = wait_for_start(submit("a")), submit("b")
    for name in "ba":
        assert running.summary.status == "running"
        cancelled = supervisor.cancel(name)
        assert (cancelled.status, cancelled.reason) == ("interrupted", "cancelled")
        assert cancelled == store[name] == supervisor.cancel(name)
    assert not waiting.started.is_set()


def test_only_a_stopped_run_is_resumed(supervisor, submit, store):
    def refuse(summary):
        pytest.fail(f"A run that is {summary.status} was reopened.")

    wait_for_start(submit("a"))
    assert supervisor.resume("a", refuse).status == "running"
    supervisor.cancel("a")
    assert supervisor.resume("a", (again := WaitingRun("a", store)).create).status == "queued"
    assert end(supervisor, again) == supervisor.resume("a", refuse)


def test_many_callers_resume_a_run_once(supervisor, submit, store):
    def reopen(_):
        reopened.append(WaitingRun("a", store))
        return reopened[-1].create()

    reopened = []
    end(supervisor, submit("a"), SetupError("Not yet."))
    with ThreadPoolExecutor(8) as callers:
        answers = list(callers.map(supervisor.resume, ["a"] * 8, [reopen] * 8))
    assert len(reopened) == 1 and all(summary.active for summary in answers)


def test_a_full_queue_refuses_a_run_before_it_is_stored(supervisor, submit, store, monkeypatch):
    monkeypatch.setattr(module, "MAX_QUEUED", 1)
    wait_for_start(submit("a"))
    submit("b")
    with pytest.raises(LimitError, match="1 jobs are waiting"):
        submit("c")
    assert "c" not in store


def test_an_ending_that_cannot_be_stored_is_still_told_and_can_be_resumed(
    supervisor, submit, store
):
    run = wait_for_start(submit("a"))
    store.is_full = True
    assert end(supervisor, run, SetupError("No such key.")).status == "failed"
    assert (store["a"].status, supervisor.refresh(store["a"]).status) == ("queued", "failed")
    store.is_full = False
    supervisor.resume("a", (again := WaitingRun("a", store)).create)
    assert end(supervisor, again).status == store["a"].status == "finished"


def test_a_shutdown_stops_every_run_and_tells_callers_to_come_back(supervisor, submit, store):
    end(supervisor, submit("done"))
    wait_for_start(submit("running"))
    submit("waiting")
    next(watch := supervisor.watch("running"))
    supervisor.close()
    assert [name for name in store if was_cut_off(store[name])] == ["running", "waiting"]
    assert {store["running"].reason, store["waiting"].reason} == {"shutdown"}
    for call in (
        lambda: list(watch),
        lambda: list(supervisor.watch("waiting")),
        lambda: supervisor.cancel("waiting"),
        lambda: supervisor.sleep(GIVE_UP_SECONDS),
        lambda: submit("late"),
    ):
        with pytest.raises(UnavailableError):
            call()


def test_unfinished_runs_are_taken_up_once_as_soon_as_their_store_answers(store, monkeypatch):
    def recover():
        attempts.append(None)
        if len(attempts) < 3:
            raise UnavailableError("Not yet.")
        return [run]

    monkeypatch.setattr(module, "_RECOVERY_RETRY_SECONDS", 0)
    attempts, run = [], WaitingRun("a", store).create()
    with closing(Supervisor("job", 1, store.__getitem__, recover)) as supervisor:
        supervisor.recover_in_background()
        wait_for_start(run)
        supervisor.ensure_ready()
        assert (end(supervisor, run).status, len(attempts)) == ("finished", 3)


def test_a_watch_that_begins_while_its_run_is_being_queued_follows_it_to_the_end(supervisor, store):
    run, looked_up = WaitingRun("a", store), threading.Event()

    class Runs(dict):
        def get(self, name):
            found = super().get(name)
            looked_up.set()
            return found

    def create_and_let_a_watch_begin():
        run.create()
        watches.append(threads.submit(lambda: list(supervisor.watch("a"))))
        assert looked_up.wait(GIVE_UP_SECONDS)
        return run

    supervisor._runs, watches = Runs(), []
    with ThreadPoolExecutor(1) as threads:
        supervisor.submit(create_and_let_a_watch_begin)
        # A watch that has given up ends at once; one that follows the run waits for this.
        threading.Timer(0.1, run.outcomes.put, [None]).start()
        assert watches[0].result()[-1].status == "finished"
