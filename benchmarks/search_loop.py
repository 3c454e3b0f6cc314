"""A campaign's tests in a campaign's batches, without its preflight and its store."""

from collections import deque
from collections.abc import Callable, Iterator

from policyfuzz_services.campaign.resolve import resolve_sizes
from policyfuzz_services.domain.records import Cases, Results
from policyfuzz_services.domain.services import FuzzerSetup, Simulation
from policyfuzz_services.domain.spec import CampaignSpec, ResolvedSpec
from policyfuzz_services.fuzzer.service import LocalFuzzer, LocalSession


def search(
    simulation: Simulation, spec: CampaignSpec, test: Callable[[Cases, LocalSession], Results]
) -> Iterator[tuple[Cases, Results]]:
    """Runs a spec's strategy with `test` in place of episodes, and yields each batch with its
    results.
    """
    info, left = simulation.describe(spec.env), spec.tests
    spec = ResolvedSpec.model_validate(dict(spec) | resolve_sizes(spec, info, left))
    session = LocalFuzzer(simulation).open(FuzzerSetup(spec=spec, environment=info))
    pending = deque[Cases]()
    while left > 0:
        while len(pending) < spec.lag and (proposals := session.ask(spec.batch_size)):
            pending.append(proposals.cases)
        results = test(cases := pending.popleft(), session)
        yield cases[:left], results[:left]
        session.tell(results)
        left -= len(cases)
