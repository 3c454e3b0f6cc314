"""The keys under `agent` and `validator` in a campaign file, with which a user states a policy."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator, model_validator

from policyfuzz_services.agent.bundle import Bundle, Ports
from policyfuzz_services.agent.conversion.formats import require_model_file
from policyfuzz_services.agent.conversion.vec_normalize import NormStats
from policyfuzz_services.domain import spec
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import Count, Model
from policyfuzz_services.domain.spec import NO_POLICY, WrapperSpec, looks_like_code
from policyfuzz_services.runtime.files import bundled_agents, resolve_in_folder
from policyfuzz_services.runtime.user_code import anchor_code_name

HUB = "hf:"
NO_STATISTICS = "none"

_NOT_A_PATH = (HUB, spec.LIVE_PREFIX, spec.PCLA_PREFIX)


def _statistics_name(value: Any) -> Any:
    """Returns a path as text, and `NO_STATISTICS` for False or any spelling of "none"."""
    if value is False or (isinstance(value, str) and value.lower() == NO_STATISTICS):
        return NO_STATISTICS
    return str(value) if isinstance(value, Path) else value


class PolicySource(Model):
    """A policy as a user names it. What is unset is taken from the files beside a checkpoint."""

    source: str = Field(min_length=1)
    """The file, folder or name."""
    statistics: Annotated[str | None, BeforeValidator(_statistics_name)] = None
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

    @field_validator("source", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        """Accepts a `Path` where the model holds text."""
        return str(value) if isinstance(value, Path) else value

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
            file = Path(self.statistics)
            statistics = NormStats.read(require_model_file(file)) if has_file else NormStats()
            bundle = statistics.attach_to(bundle)
        stated = {"frame_stack": self.frame_stack, "rescale_actions": self.rescale_actions}
        changes = {key: value for key, value in stated.items() if value is not None}
        return bundle.with_description(**changes)

    def resolve_paths(self, folder: Path) -> "PolicySource":
        """Returns a copy in which paths, and modules that lie in `folder`, are absolute."""
        source = self.source
        if source.lower() == NO_POLICY:
            source = NO_POLICY
        elif not source.startswith(_NOT_A_PATH) and source not in bundled_agents():
            if looks_like_code(source) and not (folder / source).exists():
                source = anchor_code_name(source, folder)
            else:
                source = resolve_in_folder(folder, source)
        wrappers = self.wrappers and anchor_wrappers(self.wrappers, folder)
        resolved = self.replace(source=source, wrappers=wrappers)
        return resolved.with_statistics(self.statistics, folder)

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
        name = _statistics_name(stated)
        if name and name != NO_STATISTICS:
            name = resolve_in_folder(folder, str(name))
        return self.replace(statistics=name)


def anchor_wrappers(wrappers: list[WrapperSpec], folder: Path) -> list[WrapperSpec]:
    """Returns the wrappers with absolute names for those whose modules lie in `folder`."""
    return [wrapper.replace(name=anchor_code_name(wrapper.name, folder)) for wrapper in wrappers]
