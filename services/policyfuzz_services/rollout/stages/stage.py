"""The base class of the stages of the pipeline."""

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import Step


class Stage:
    """Serves one batch of episodes, of which `rows` are the running ones. It changes no array.

    By default each method passes on what it is given.
    """

    flags: Array | None = None
    """A uint8 column of `Flag`, over all the episodes."""
    extras: Arrays | None = None
    """Its float64 columns of the info's `extras`, over all the episodes."""

    def observe(self, rows: Array, observations: Arrays) -> Arrays:
        """Returns what the policy sees after a reset or a step."""
        return observations

    def act(self, rows: Array, actions: Array) -> Array:
        """Returns what the simulator gets in place of the policy's actions."""
        return actions

    def judge(self, rows: Array, step: Step) -> Step:
        """Returns the simulator's step, with the outcomes of the episodes that end here."""
        return step

    def signals(self, row: int) -> Array | None:
        """As `Episodes.signals`."""
        return None
