"""Campaigns and studies with scripted tests, written by the real metrics service."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np

from policyfuzz_services.campaign.totals import Totals
from policyfuzz_services.domain import records
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.records import Cases, Origin, Outcome, Phase, Trajectories, Verdict
from policyfuzz_services.domain.spaces import Spaces, TensorSpec
from policyfuzz_services.domain.spec import CampaignSpec, ResolvedSpec
from policyfuzz_services.domain.summary import Checkpoint, Manifest, Summary
from policyfuzz_services.metrics.service import LocalMetrics
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.policies import PolicyFolder
from policyfuzz_services.metrics.store.studies import StudyDirectory, StudyManifest

LINE = [Coordinate.real("x", 0, 1)]


@dataclass
class Row:
    """One test. Unless `states` says otherwise, its one step stays at its input."""

    input: object
    outcome: str = "crash"
    verdict: str = "valid"
    seconds: float = 1.0
    env_seed: int = 0
    phase: str = "search"
    origin: str = "random"
    generation: int = -1
    root: int | None = None
    states: object = None


def passed(input, **more):
    return Row(input, "pass", "none", **more)


def mutant(input, root, generation=1, **more):
    return Row(input, origin="mutant", root=root, generation=generation, **more)


def write_campaign(path, rows, coordinates=LINE, state_size=1, status="finished", **settings):
    tensor = TensorSpec(name="t", kind="box", dtype="float32", shape=(1,), low=[0], high=[1])
    info = EnvironmentInfo(
        input_space=InputSpace(coordinates=coordinates),
        spaces=Spaces(observations=[tensor], action=tensor),
        horizon=100,
        state_size=state_size,
        state_low=[0],
        state_high=[1],
        descriptor_size=1,
    )
    policies = PolicyFolder(path.parent / ".policies")
    policy = {"policy": policies.put_policy(b"weights"), "source": settings.pop("source", "a.zip")}
    defaults = {"env": "toy", "strategy": "guided", "agent": policy, "validator": policy}
    defaults |= {"batch_size": 1, "lag": 1, "initial_size": 1}
    defaults |= {} if "time" in settings else {"tests": len(rows)}
    spec = ResolvedSpec.model_validate(defaults | settings)
    manifest = Manifest(spec=spec, environment=info, versions={}, created="today", status="queued")
    summary = Summary(id=path.name, status="queued", env=spec.env.name, strategy=spec.strategy)
    totals = Totals(manifest)
    with closing(LocalMetrics(path.parent, policies)) as metrics:
        metrics.create(manifest, summary)
        if rows:
            tests = _tests(rows, state_size)
            # In two segments, so that readers have to join them.
            for part in filter(len, (tests[: len(rows) // 2], tests[len(rows) // 2 :])):
                metrics.record(path.name, totals.add(part))
        ended = summary.replace(status=status, seconds=rows[-1].seconds if rows else 0.0)
        metrics.commit(Checkpoint(totals.summarise(ended, [])))
    return CampaignDirectory(path)


def write_study(path, campaigns, seed=0, **settings):
    """`campaigns` maps each strategy to the rows of each repeat; None has not begun."""
    study = StudyDirectory(path)
    spec = CampaignSpec(env=settings.get("env", "toy"), seed=seed)
    repeats = len(campaigns["random"])
    study.write(StudyManifest(id="test", strategies=list(campaigns), repeats=repeats, spec=spec))
    for slot in study.slots():
        own = {"strategy": slot.spec.strategy, "seed": slot.spec.seed}
        if (rows := campaigns[own["strategy"]][own["seed"] - seed]) is not None:
            write_campaign(slot.directory.path, rows, **own, **settings)
    return path


def crashing(count, tests=12):
    """Rows with that many distinct crashes, in two tight bunches that cluster at once."""
    inputs = [index % 2 * 0.9 + index / 10_000 for index in range(tests)]
    return [*map(Row, inputs[:count]), *map(passed, inputs[count:])]


def _tests(rows, state_size):
    def codes(kind, name):
        return np.array([kind[getattr(row, name).upper()] for row in rows], dtype=np.int8)

    def column(name):
        return np.array([getattr(row, name) for row in rows])

    inputs = column("input").reshape(len(rows), -1)
    episodes = [
        np.full((2, state_size), first) if row.states is None else np.array(row.states)
        for row, first in zip(rows, inputs[:, 0], strict=True)
    ]
    episodes = [states.reshape(-1, state_size).astype(np.float32) for states in episodes]
    lengths = np.array([len(states) for states in episodes])
    numbers = {}
    proposals = records.Proposals(
        cases=Cases.of(inputs, column("env_seed")),
        phases=codes(Phase, "phase"),
        origins=codes(Origin, "origin"),
        generations=column("generation"),
        roots=np.array([i if row.root is None else row.root for i, row in enumerate(rows)]),
        parents=np.full(len(rows), -1),
    )
    results = records.Results(
        outcomes=codes(Outcome, "outcome"),
        verdicts=codes(Verdict, "verdict"),
        steps=lengths - 1,
        returns=np.zeros(len(rows)),
        final_states=np.array([states[-1] for states in episodes]),
        trajectory_hashes=np.array(
            [numbers.setdefault(states.tobytes(), len(numbers)) for states in episodes], np.uint64
        ),
        extras={},
        errors=["broke" * (row.outcome == "error") for row in rows],
        trajectories=Trajectories(
            lengths=lengths,
            states=np.concatenate(episodes),
            actions=np.zeros((lengths.sum(), 1), np.float32),
            rewards=np.zeros(lengths.sum()),
        ),
    )
    return records.Tests(proposals=proposals, results=results, seconds=column("seconds") * 1.0)
