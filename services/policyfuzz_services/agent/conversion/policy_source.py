"""The keys under `agent` and `validator` in a campaign file, with which a user states a policy."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator, model_validator

from policyfuzz_services.agent.bundle import Bundle, Ports
from policyfuzz_services.agent.conversion.formats import require_model_file
from policyfuzz_services.agent.conversion.vec_normalize import NormalisationStatistics
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import Count, Model
from policyfuzz_services.domain.spec import (
    LIVE_PREFIX,
    NO_POLICY,
    PCLA_PREFIX,
    WrapperSpec,
    looks_like_code,
)
from policyfuzz_services.runtime.files import bundled_agents, resolve_in_folder
from policyfuzz_services.runtime.user_code import anchor_code_name

HUB = "hf:"
NO_STATISTICS = "none"


class PolicySource(Model):
    """A policy as a user names it. What is unset is taken from the files beside a checkpoint."""

    source: str = Field(min_length=1)
    """The file, folder or name."""
    statistics: str | None = None
    """A VecNormalize file, or `none`. By default it is searched for."""
    frame_stack: Count | None = Field(default=None, le=256)
    """As VecFrameStack, inside or outside VecNormalize."""
    wrappers: list[WrapperSpec] | None = None
    """The Gymnasium wrappers of its training, each a name or `{name, arguments}`."""
    stochastic: bool = False
    """Samples actions, with noise that the case fixes. Not for gSDE."""
    rescale_actions: bool | None = None
    """`true` maps its bounds linearly to the environment's, and `false` only clips."""
    onnx: Ports | None = None
    """The output that is the `action`, `inputs` to observation keys, `state` inputs to
    outputs, and `constants`.
    """
    activation: str | None = None
    """The activation of an rsl_rl checkpoint without `params/agent.yaml`. If it is unset, ELU is
    guessed, which blocks a gate.
    """
    ignore: list[str] = Field(default_factory=list)
    """Keys of its `agent.yaml`, checkpoint or ONNX metadata to neither use nor check."""

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_source(cls, value: Any) -> Any:
        """Reads a bare name or path as `{source: NAME}`."""
        return {"source": str(value)} if isinstance(value, str | Path) else value

    @field_validator("source", "statistics", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        """Accepts a `Path` where the model holds text."""
        return str(value) if isinstance(value, Path) else value

    @field_validator("statistics", mode="before")
    @classmethod
    def _read_none(cls, value: Any) -> Any:
        """Reads `false` and any spelling of "none" as the word `none`."""
        return _normalise_none(value)

    @property
    def changes_bundle(self) -> bool:
        """Whether any key is set that makes the bundle differ from the source's own."""
        return bool(self.statistics or self.frame_stack or self.rescale_actions or self.onnx)

    def apply_to(self, bundle: Bundle) -> Bundle:
        """Returns the bundle with the stated statistics, frame stack and action rescaling added."""
        if self.onnx and bundle.description.algorithm != "ONNX":
            raise SetupError(f"The key `onnx` is for an .onnx file, which {self.source} is not.")
        has_file = self.statistics not in (None, "", NO_STATISTICS)
        if not bundle.has_network and (has_file or self.frame_stack or self.rescale_actions):
            raise SetupError(
                "A policy in Python does its own normalising, frame stacking and rescaling."
            )
        if self.statistics:
            statistics = (
                NormalisationStatistics.read(require_model_file(Path(self.statistics)))
                if has_file
                else NormalisationStatistics()
            )
            bundle = statistics.attach_to(bundle)
        stated = {"frame_stack": self.frame_stack, "rescale_actions": self.rescale_actions}
        changes = {key: value for key, value in stated.items() if value is not None}
        return replace(bundle, description=bundle.description.replace(**changes))

    def resolve_paths(self, folder: Path) -> "PolicySource":
        """Returns a copy in which paths, and modules that lie in `folder`, are absolute."""
        source = self.source
        if source.lower() == NO_POLICY:
            source = NO_POLICY
        elif (
            not source.startswith((HUB, LIVE_PREFIX, PCLA_PREFIX))
            and source not in bundled_agents()
        ):
            is_code = looks_like_code(source) and not (folder / source).exists()
            source = (
                anchor_code_name(source, folder) if is_code else resolve_in_folder(folder, source)
            )
        return self.with_statistics(self.statistics, folder).replace(
            source=source,
            wrappers=self.wrappers
            and [
                wrapper.replace(name=anchor_code_name(wrapper.name, folder))
                for wrapper in self.wrappers
            ],
        )

    def set_up_like(self, other: "PolicySource | None") -> "PolicySource":
        """Returns a copy whose unset keys are taken from `other`, a checkpoint of the same agent.

        A statistics file belongs to one checkpoint, so it is taken only from the same source.
        """
        if other is None:
            return self
        keys = other.model_fields_set - self.model_fields_set
        if other.statistics != NO_STATISTICS and other.source != self.source:
            keys.discard("statistics")
        elif not self.statistics:
            keys.add("statistics")
        return self.replace(**{key: getattr(other, key) for key in keys})

    def with_statistics(self, stated: Any, folder: Path) -> "PolicySource":
        """Returns a copy with the stated statistics: `none`, or a path that starts at `folder`."""
        name = _normalise_none(stated)
        if name and name != NO_STATISTICS:
            name = resolve_in_folder(folder, str(name))
        return self.replace(statistics=name)


def _normalise_none(value: Any) -> Any:
    """Returns `NO_STATISTICS` for False or any spelling of "none", and other values unchanged."""
    is_none = value is False or (isinstance(value, str) and value.lower() == NO_STATISTICS)
    return NO_STATISTICS if is_none else value
