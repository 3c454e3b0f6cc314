"""Plain imitation of the validator (DAgger). It mostly swaps the agent for the validator."""

from collections import deque
from collections.abc import Iterator

import torch

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.spec import ResolvedSpec
from policyfuzz_services.jobs.repair.cases import CaseSplits, Dataset, rounds
from policyfuzz_services.jobs.repair.exploration import Explorer, tensors
from policyfuzz_services.jobs.repair.observations import actions_along, decisions, network_inputs
from policyfuzz_services.jobs.repair.trainable_policy import TrainablePolicy

_REMEMBERED_ROUNDS = 10
_LEARNING_RATE, _BATCH, _UPDATES_A_ROUND = 5e-4, 512, 400


def refuse_without_teacher(spec: ResolvedSpec) -> None:
    if not spec.validator or spec.validator.wrappers != spec.agent.wrappers:
        raise SetupError(
            "The method imitate needs a campaign whose validator has the agent's wrappers; "
            "use the default method, which needs no validator."
        )


def imitate(
    trainable: TrainablePolicy, splits: CaseSplits, dataset: Dataset, episodes: int
) -> Iterator[float]:
    """Trains the policy, and yields the share that is done after each round."""
    teacher, spaces = splits.spec.validator, splits.info.spaces
    assert teacher
    explorer = Explorer.of(trainable, network_inputs(splits.usual, spaces, trainable.original))
    optimiser = torch.optim.Adam(explorer.parameters(), _LEARNING_RATE)
    remembered: deque[tuple[dict[str, torch.Tensor], torch.Tensor]] = deque(
        maxlen=_REMEMBERED_ROUNDS
    )
    for results, done in rounds(explorer, splits, dataset.crashes, episodes):
        paths = results.trajectories
        assert paths is not None
        rows = decisions(paths)
        advice = torch.from_numpy(actions_along(paths, spaces, splits.agent, teacher)[rows])
        remembered.append(
            (tensors(network_inputs(paths, spaces, trainable.original), rows), advice)
        )
        for turn in torch.randint(len(remembered), (_UPDATES_A_ROUND,)).tolist():
            inputs, advice = remembered[turn]
            batch = torch.randint(len(advice), (_BATCH,))
            centres = explorer.centres({name: each[batch] for name, each in inputs.items()})
            optimiser.zero_grad()
            explorer.log_chance(centres, advice[batch]).mean().neg().backward()
            optimiser.step()
        yield done
