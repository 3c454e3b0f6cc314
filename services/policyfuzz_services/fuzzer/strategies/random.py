"""Random search, the baseline: independent inputs, none twice."""

from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.records import NO_GENERATION, Phase, Proposals, Results
from policyfuzz_services.fuzzer.strategy import Notes, Strategy


class Random(Strategy[Model]):
    """Proposes independent random inputs, and ignores their results."""

    needs_coordinates = False

    def ask(self, count: int) -> tuple[Proposals, Notes]:
        """Returns `count` new random inputs, with no notes."""
        return self.case_factory.fresh(count, Phase.SEARCH, NO_GENERATION), {}

    def tell(self, proposals: Proposals, results: Results, notes: Notes) -> None:
        """Ignores the results, since random search learns nothing."""
