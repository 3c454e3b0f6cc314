"""What a user may ask of a monitor's training and of its evaluation."""

from typing import Annotated

from pydantic import Field

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import Count, Model, Positive, Whole
from policyfuzz_services.monitor.model import Kind

_DEFAULTS = {
    "early": {"epochs": 20, "false_alarms": 0.02, "seed": 0},
    "todynet": {"epochs": 100, "batch_size": 512, "learning_rate": 1e-4, "seed": 42},
}


class EvaluationOptions(Model):
    episodes: Whole | None = None
    """How many held-out crashes, and as many passes, are followed from start to end."""

    def episodes_for(self, model: Kind) -> int:
        # TodyNet takes seconds for one episode.
        default = 2_000 if model == "early" else 0
        if self.episodes == 0 and default:
            raise SetupError("An early monitor is scored on episodes alone; raise --episodes.")
        return default if self.episodes is None else self.episodes


class TrainingOptions(EvaluationOptions):
    model: Kind = "early"
    strategy: str | None = None
    matrix: bool = False
    lead: Annotated[Count, Field(le=1_000_000)] = 20
    false_alarms: Annotated[Positive, Field(lt=1)] | None = None
    epochs: Count | None = None
    batch_size: Annotated[Count, Field(le=1_024)] | None = None
    learning_rate: Annotated[Positive, Field(le=1)] | None = None
    seed: Whole | None = None

    def settled(self) -> "TrainingOptions":
        """With the model's defaults."""
        if self.matrix and self.strategy:
            raise SetupError("--matrix trains on each strategy in turn; leave out --strategy.")
        self.episodes_for(self.model)
        stated, defaults = self.model_dump(exclude_none=True), _DEFAULTS[self.model]
        for other, own in _DEFAULTS.items():
            for name in sorted(stated.keys() & own.keys() - defaults.keys()):
                raise SetupError(f"--{name.replace('_', '-')} goes only with --model {other}.")
        return self.replace(**defaults | stated)
