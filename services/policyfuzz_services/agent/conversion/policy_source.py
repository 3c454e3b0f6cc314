"""The keys under `agent` and `validator` in a campaign file, with which a user states a policy."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator, model_validator

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.agent.conversion.formats import BUNDLE, require_model_file
from policyfuzz_services.agent.conversion.vec_normalize import NormStats
from policyfuzz_services.agent.pipeline import MAX_ENCODERS, Inputs
from policyfuzz_services.agent.ports import Ports
from policyfuzz_services.domain import spec
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import Count, Model, omitted_unless_set
from policyfuzz_services.domain.spec import NO_POLICY, WrapperSpec, looks_like_code
from policyfuzz_services.robot.scripts.spec import SCRIPT
from policyfuzz_services.runtime.files import bundled_agents, resolve_in_folder
from policyfuzz_services.runtime.user_code import anchor_code_name

HUB = "hf:"
NO_STATISTICS = "none"
NO_PIPELINE = "`inputs` and `encoders` are for an ONNX or TorchScript file, which {} is not."

_NOT_A_PATH = (HUB, spec.LIVE_PREFIX, spec.PCLA_PREFIX)


def _statistics_name(value: Any) -> Any:
    """Returns a path as text, and `NO_STATISTICS` for False or any spelling of "none"."""
    if value is False or (isinstance(value, str) and value.lower() == NO_STATISTICS):
        return NO_STATISTICS
    return str(value) if isinstance(value, Path) else value


class _NamedFile(Model):
    """The base class of keys with a `source`, which users may write as that source alone."""

    source: str = Field(min_length=1)
    """The file, folder or name."""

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


class EncoderSource(_NamedFile):
    """An encoder or estimator in an ONNX or TorchScript file, whose output feeds the actor."""

    inputs: Inputs = omitted_unless_set({})
    """What feeds it, like the actor's `inputs`."""
    output: int | str | None = None
    """The name or position of the encoder's output, if it has several."""
    onnx: Ports | None = None
    """The encoder's recurrent `state` and `constants`, with the keys of a policy's `onnx`."""


class PolicySource(_NamedFile):
    """A policy as a user names it. What is unset is taken from the files beside a checkpoint."""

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
    inputs: Inputs = omitted_unless_set({})
    """The observation groups and encoders that are joined, in order, into the network's input; or
    such a list for each input, by its name. By default inputs are matched by name, or by size.
    """
    encoders: dict[Annotated[str, Field(min_length=1)], EncoderSource] = omitted_unless_set(
        {}, max_length=MAX_ENCODERS
    )
    """Networks that run before the actor, in this order, by name: each a file, or its keys."""

    @property
    def changes_bundle(self) -> bool:
        """Whether any key is set that makes the bundle differ from the source's own."""
        keys = (self.statistics, self.frame_stack, self.rescale_actions, self.onnx)
        return any(keys) or bool(self.inputs or self.encoders)

    def apply_to(self, bundle: Bundle) -> Bundle:
        """Returns the bundle with the stated statistics, frame stack and action rescaling added."""
        if self.onnx and bundle.description.algorithm != "ONNX":
            raise SetupError(f"The key `onnx` is for an .onnx file, which {self.source} is not.")
        if (self.inputs or self.encoders) and not bundle.description.pipeline:
            raise SetupError(NO_PIPELINE.format(self.source))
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
        elif not source.startswith(_NOT_A_PATH) and source not in (SCRIPT, *bundled_agents()):
            if looks_like_code(source) and not (folder / source).exists():
                source = anchor_code_name(source, folder)
            else:
                source = resolve_in_folder(folder, source)
        wrappers = self.wrappers and anchor_wrappers(self.wrappers, folder)
        resolved = self.replace(source=source, wrappers=wrappers)
        if self.encoders:
            encoders = {
                name: encoder.replace(source=resolve_in_folder(folder, encoder.source))
                for name, encoder in self.encoders.items()
            }
            resolved = resolved.replace(encoders=encoders)
        return resolved.with_statistics(self.statistics, folder)

    def set_up_like(self, other: "PolicySource | None") -> "PolicySource":
        """Returns a copy whose unset keys are taken from `other`, a checkpoint of the same agent.

        A statistics file belongs to one checkpoint, so it is taken only from the same source.
        So do encoders, for which files of the same names beside this source are taken.
        """
        if other is None:
            return self
        keys = other.model_fields_set - self.model_fields_set
        if other.statistics != NO_STATISTICS and other.source != self.source:
            keys.discard("statistics")
        elif not self.statistics:
            keys.add("statistics")
        if self.source.lower().endswith(BUNDLE):
            keys -= {"inputs", "encoders"}
        inherited = {key: getattr(other, key) for key in keys}
        if "encoders" in keys and other.source != self.source:
            inherited["encoders"] = {
                name: encoder.replace(source=self._own_encoder_file(encoder, other))
                for name, encoder in other.encoders.items()
            }
        return self.replace(**inherited)

    def _own_encoder_file(self, encoder: EncoderSource, owner: "PolicySource") -> str:
        """Returns the file beside this source that stands for an encoder of another checkpoint.

        Checkpoints lie in folders of their own, or are numbered, as body_800 and encoder_800.
        """
        theirs, old, new = Path(encoder.source), Path(owner.source), Path(self.source)
        stem = theirs.stem
        labels = [re.search(r"[_-][^_-]+$", path.stem) for path in (old, new)]
        if labels[0] and labels[1] and stem.endswith(labels[0][0]):
            stem = stem.removesuffix(labels[0][0]) + labels[1][0]
        own = new.with_name(stem + theirs.suffix)
        if not own.is_file() or own.resolve() == theirs.resolve():
            raise SetupError(
                f"{theirs} is the encoder of {old.name}, and {new} needs its own; put each "
                f"checkpoint in a folder with its own {theirs.name}."
            )
        return str(own)

    def with_statistics(self, stated: Any, folder: Path) -> "PolicySource":
        """Returns a copy with the stated statistics: `none`, or a path that starts at `folder`."""
        name = _statistics_name(stated)
        if name and name != NO_STATISTICS:
            name = resolve_in_folder(folder, str(name))
        return self.replace(statistics=name)


def anchor_wrappers(wrappers: list[WrapperSpec], folder: Path) -> list[WrapperSpec]:
    """Returns the wrappers with absolute names for those whose modules lie in `folder`."""
    return [wrapper.replace(name=anchor_code_name(wrapper.name, folder)) for wrapper in wrappers]
