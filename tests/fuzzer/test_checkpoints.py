"""The saved state in checkpoints: its keys, its version, and the upgrade from format 1."""

import importlib
import pkgutil
from dataclasses import fields

import numpy as np
import pytest
import safetensors.numpy

from policyfuzz_services import campaign, domain, fuzzer
from policyfuzz_services.domain import state
from policyfuzz_services.domain.batches import Batch
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.state import StoredBatch
from policyfuzz_services.fuzzer.entries import Entries
from policyfuzz_services.runtime.upgrade_state import upgrade_state

# Checkpoints hold these keys, and these names of batches and their columns. A change to any of them
# needs the next version and an upgrade step. A class that is no batch may be renamed freely.
PINNED_VERSION = 2
STORED_KEYS = {
    "Checkpointer": "totals snapshot",
    "Totals": "counts digest cases trajectories kept_bytes searched error search_totals",
    "_SearchTotals": "tests least_margins failure_kinds last_new_kind",
    "FailureKinds": "causes replaced endings moments",
    "HashSet": "runs",
    "CaseFactory": "issued seen rng blocks waiting dry",
    "Reservoir": "seen rows keys",
    "LocalSession": "strategy case_factory in_flight",
    "CmaEs": "explored searches begun basins starts told ranked_at",
    "_RunningSearch": "start objective search issued margins",
    "Bandit": "pulls reward squared_reward",
    "CrashPortfolio": "arms bandit tests rewarded",
    "CureFuzz": "curiosity states returns novel far",
    "Curiosity": "predictor",
    "Diffusion": "learner",
    "GModel": "generator grid visits buffer round generated random_left",
    "InputGenerator": "diffusion examples",
    "LocalSearch": """best least columns points probed probed_at mean width generations idle
        scale least_effect held_effect""",
    "Freshness": "states pairs moments surprising",
    "GaussianMixture": "weights sums squares whitening offsets log_peaks",
    "MdpFuzz": "pool cumulative",
    "MdpFuzzGmm": "freshness",
    "FailureShrinker": "cases rounds waiting",
    "Portfolio": "failure_kinds milder cma_es screening severe shares tests new random_failures",
    "StepShares": "tests steps reward",
    "BehaviourMap": "grid moments projection",
    "Grid": "low high",
    "QdFuzz": "corpus map elites cells",
    "CrashReward": "trajectories moments known",
    "History": "tests told",
    "Screening": "crash_reward history examples fitted_at",
    "SeqDivFuzz": "network_rng crashes passes trained trained_at recall counts",
    "Severe": "points margins",
    "OutlierDetector": "recent",
    "SlotPool": "entries log_weights tries busy",
    "SlotSearch": "pool refills",
    "InitialPhase": "missing unprobed in_flight",
    "Strategy": "rng initial",
}
ENTRIES = "ids inputs env_seeds generations roots returns"
BATCH_COLUMNS = {
    "Basins": "objectives centres matters margins",
    "Cases": "ids inputs env_seeds",
    "Entries": ENTRIES,
    "Failures": "ids labels points sizes endings",
    "HistoryEntries": f"{ENTRIES} steps crashed reward features",
    "Proposals": "cases phases origins generations roots parents",
    "SlotEntries": f"{ENTRIES} final_states",
    "StartCandidates": "tests margins spent",
}


class Owner:
    saved = state.stored_keys(rng="rng", things="_things")

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self._things = None


def stateful_classes():
    for package in (campaign, domain, fuzzer):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            for member in vars(importlib.import_module(module.name)).values():
                if isinstance(member, type) and "saved" in vars(member):
                    yield member


def format_1(value):
    """Serialises a value without a version, as format 1 did."""
    tensors = safetensors.numpy.load(state.dumps(value))
    del tensors["version"]
    return safetensors.numpy.save(tensors)


def test_the_stored_keys_are_explicit_and_are_those_of_this_version():
    declared = {kind.__name__: kind.saved for kind in stateful_classes()}
    assert all(isinstance(saved, dict) for saved in declared.values())
    assert not [key for saved in declared.values() for key in saved if key.startswith("_")]
    assert {name: set(saved) for name, saved in declared.items()} == {
        name: set(keys.split()) for name, keys in STORED_KEYS.items()
    }
    for name, columns in BATCH_COLUMNS.items():
        assert {field.name for field in fields(Batch.kinds[name])} == set(columns.split())
    assert state.VERSION == PINNED_VERSION


def test_saved_state_comes_back_with_its_types():
    before, after = Owner(), Owner()
    before.rng.random(3)
    before._things = {(1, 2): [b"x", np.float32(2), None], "cases": Cases.of(np.ones((2, 3)))}
    state.restore(after, state.save(before))
    assert after.rng.random() == before.rng.random()
    assert after._things[1, 2] == [b"x", 2, None]
    assert type(after._things[1, 2][1]) is np.float32
    assert after._things["cases"].inputs.shape == (2, 3)


def test_renaming_an_attribute_leaves_the_file_as_it_is():
    class Renamed:
        saved = state.stored_keys(rng="_generator", things="items")
        _generator, items = np.random.default_rng(0), None

    assert state.save(Renamed()) == state.save(Owner())


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (state.save(Owner())[:-5], "damaged"),
        (format_1(state.loads(state.save(Owner()))), "version 1"),
        (state.dumps({"things": 1}), "lacks 'rng'"),
    ],
    ids=["damaged", "old", "incomplete"],
)
def test_state_that_does_not_fit_is_refused(data, cause):
    with pytest.raises(SetupError, match=cause):
        state.restore(Owner(), data)


def test_a_second_batch_cannot_take_the_name_that_checkpoints_use():
    with pytest.raises(TypeError, match="Entries"):
        type("Entries", (Batch,), {})
    assert Batch.kinds["Entries"] is Entries


def upgraded(strategy_name, strategy, totals=None):
    """Returns the totals and the session of a format-1 campaign after its upgrade."""
    session = format_1({"strategy": strategy, "_issuer": {"_dry": False}, "_in_flight": []})
    data = upgrade_state(format_1({"tally": totals or {}, "snapshot": session}), strategy_name)
    assert upgrade_state(data, strategy_name) == data
    stored = state.loads(data)
    return stored["totals"], state.read(stored["snapshot"], lambda batch: batch)[1]


PLUG_IN = {"initial": {"_missing": 3}, "_pool": {"_pay": 1}, "worst": 2}
UPGRADED_PLUG_IN = PLUG_IN | {"initial": {"missing": 3}}


def test_the_upgrade_leaves_a_plug_ins_keys_and_the_users_names_alone():
    totals = {"counts": {"_slow": 1}, "_search_totals": {"_least": {"_slow": 0.5}}}
    totals, session = upgraded("descent", PLUG_IN, totals)
    assert totals == {"counts": {"_slow": 1}, "search_totals": {"least_margins": {"_slow": 0.5}}}
    assert session == {
        "strategy": UPGRADED_PLUG_IN,
        "case_factory": {"dry": False},
        "in_flight": [],
    }


def test_the_upgrade_reaches_the_arms_of_a_portfolio_and_their_searches():
    cma_es = {"_searches": {1: format_1({"search": {"_idle": 2}})}}
    screening = {"_history": {"tests": StoredBatch("Remembered", {"pay": 1})}}
    arms = {"descent": PLUG_IN, "cma-es": cma_es, "screening": screening}
    totals, session = upgraded("portfolio", {"_named": {n: format_1(a) for n, a in arms.items()}})
    arms = {n: state.read(a, lambda batch: batch) for n, a in session["strategy"]["arms"].items()}
    assert totals == {"search_totals": None}
    assert arms["descent"] == (2, UPGRADED_PLUG_IN)
    history = {"tests": StoredBatch("HistoryEntries", {"reward": 1})}
    assert arms["screening"] == (2, {"history": history})
    assert state.read(arms["cma-es"][1]["searches"][1], None) == (2, {"search": {"idle": 2}})


@pytest.mark.parametrize("data", [b"", b"damaged"])
def test_the_upgrade_passes_on_what_it_cannot_read(data):
    assert upgrade_state(data, "random") == data
