"""Recognises what kind of policy a user has named, and converts it."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import Field, model_validator

from policyfuzz_services.agent.bundle import PCLA_NAME, Bundle, Description
from policyfuzz_services.agent.conversion import zoo
from policyfuzz_services.agent.conversion.statistics import with_saved_statistics, with_statistics
from policyfuzz_services.core import limits
from policyfuzz_services.core.bundled import bundled_agents
from policyfuzz_services.core.code import LIVE, PCLA, anchor, looks_like_code
from policyfuzz_services.core.errors import LimitError, SetupError, describe, suggest
from policyfuzz_services.core.files import within
from policyfuzz_services.core.model import Count, Model
from policyfuzz_services.core.spec import NO_POLICY, WrapperSpec

HUB = "hf:"


class PolicySource(Model):
    """A policy as a user names it. What is unset is taken from the files beside a checkpoint."""

    source: str = Field(min_length=1)
    statistics: str | None = None
    frame_stack: Count | None = Field(default=None, le=256)
    wrappers: list[WrapperSpec] | None = None
    stochastic: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_source(cls, value: Any) -> Any:
        return {"source": str(value)} if isinstance(value, str | Path) else value

    @property
    def changes_bundle(self) -> bool:
        return bool(self.statistics or self.frame_stack)

    def applied_to(self, bundle: Bundle) -> Bundle:
        """Adds the statistics and the frame stack that are stated."""
        if not bundle.graph and self.changes_bundle:
            raise SetupError("A policy in Python does its own normalising and frame stacking.")
        if self.statistics:
            bundle = with_saved_statistics(bundle, _checked(Path(self.statistics)))
        return _stacked(bundle, self.frame_stack) if self.frame_stack else bundle

    def anchored(self, folder: Path) -> "PolicySource":
        """Makes paths, and modules that lie in `folder`, independent of the working directory."""
        source = self.source
        if source.lower() == NO_POLICY:
            source = NO_POLICY
        elif not source.startswith((HUB, LIVE, PCLA)) and source not in bundled_agents():
            is_code = looks_like_code(source) and not (folder / source).exists()
            source = anchor(source, folder) if is_code else within(folder, source)
        return self.replace(
            source=source,
            statistics=self.statistics and within(folder, self.statistics),
            wrappers=self.wrappers
            and [wrapper.replace(name=anchor(wrapper.name, folder)) for wrapper in self.wrappers],
        )


def convert(policy: PolicySource, trust_code: bool = False) -> Bundle:
    """`trust_code` allows a checkpoint's own pickled classes to run, here and only here."""
    source, companions = policy.source, zoo.Companions()
    if source.startswith(HUB):
        from policyfuzz_services.agent.conversion import hub

        path, companions = hub.download(source)
    elif source.startswith(PCLA):
        return policy.applied_to(_of_pcla(source.removeprefix(PCLA)))
    elif looks_like_code(source) and not Path(source).exists():
        return policy.applied_to(of_function(source))
    else:
        path = _locate(source)
        if path.suffix.lower() not in (".onnx", ".safetensors"):
            companions = zoo.companions_of(path)

    statistics = policy.statistics or companions.statistics
    if companions.needs_statistics and not statistics:
        raise SetupError(
            f"{path} was trained on normalised observations, but its vecnormalize.pkl is missing; "
            "put it back, or name it with --statistics."
        )
    if companions.wrappers and policy.wrappers is None:
        raise SetupError(
            f"{path} was trained with the wrappers {companions.wrappers!s:.200}; list them "
            "under the policy's `wrappers` in a campaign file, or write `wrappers: []` for none."
        )
    bundle = _read(path, trust_code)
    frames = policy.frame_stack or max(companions.frame_stack, bundle.description.frame_stack)
    found = policy.replace(statistics=statistics, frame_stack=frames if frames > 1 else None)
    return found.applied_to(bundle)


def of_function(name: str) -> Bundle:
    reason = "a Python function takes no noise"
    return Bundle(Description(algorithm="Python", function=name, deterministic_because=reason))


def _of_pcla(name: str) -> Bundle:
    if not re.fullmatch(PCLA_NAME, name):
        raise SetupError(
            f"{name!r:.60} is none of PCLA's Roach and CaRL agents; "
            f"name one such as {PCLA}carl_roach_0 or {PCLA}carl_carlv11."
        )
    reason = "PCLA chooses how its agents sample"
    return Bundle(Description(algorithm="PCLA", pcla=name, deterministic_because=reason))


def of_model(model: Any) -> Bundle:
    """Converts a live Stable-Baselines3 model, with the vector wrappers of its environment."""
    from stable_baselines3.common.vec_env import VecFrameStack, unwrap_vec_wrapper

    from policyfuzz_services.agent.conversion.checkpoint import Checkpoint, plain_settings
    from policyfuzz_services.agent.conversion.export import export

    bundle = export(Checkpoint(model.policy, plain_settings(vars(model)), model.policy_kwargs))
    if normaliser := model.get_vec_normalize_env():
        bundle = with_statistics(bundle, vars(normaliser))
    stack: Any = model.env and unwrap_vec_wrapper(model.env, VecFrameStack)
    return _stacked(bundle, stack.stacked_obs.n_stack if stack else 1)


def _stacked(bundle: Bundle, frames: int) -> Bundle:
    return replace(bundle, description=bundle.description.replace(frame_stack=frames))


def _locate(source: str) -> Path:
    bundled = bundled_agents()
    path = bundled.get(source, Path(source))
    # Stable-Baselines3 adds the suffix when it saves, so people leave it out.
    with_suffix = Path(f"{path}.zip")
    if not path.is_file() and with_suffix.is_file():
        return with_suffix
    if path.is_dir():
        return zoo.checkpoint_in(path)
    if not path.exists() and not path.suffix:
        raise SetupError(
            f"{source} is neither a file nor a bundled agent; {suggest(path.name, bundled)}"
        )
    return path


def _checked(path: Path) -> Path:
    if not path.is_file():
        raise SetupError(f"There is no file {path}.")
    _refuse_large(path, path.stat().st_size)
    return path


def _refuse_large(path: Path, size: int) -> None:
    if size > limits.MODEL_BYTES:
        raise LimitError(
            f"{path} is {size // limits.MIB} MiB, "
            f"and the limit is {limits.MODEL_BYTES // limits.MIB} MiB."
        )


def _read(path: Path, trust_code: bool) -> Bundle:
    suffix = _checked(path).suffix.lower()
    if suffix == ".onnx":
        return _read_onnx(path)
    if suffix == ".safetensors":
        bundle = Bundle.from_bytes(path.read_bytes(), str(path))
        if bundle.description.function and not trust_code:
            raise SetupError(
                f"{path} names the code {bundle.description.function!r}; "
                "pass --trust-code if you trust the file."
            )
        return bundle
    # Late, because torch takes seconds to import and nothing else here needs it.
    from policyfuzz_services.agent.conversion.checkpoint import read_checkpoint
    from policyfuzz_services.agent.conversion.export import export

    return export(read_checkpoint(path, trust_code))


def _read_onnx(path: Path) -> Bundle:
    import onnx
    from onnx.external_data_helper import ExternalDataInfo, uses_external_data

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        outside = {
            path.parent / ExternalDataInfo(tensor).location
            for tensor in model.graph.initializer
            if uses_external_data(tensor)
        }
        _refuse_large(path, sum(file.stat().st_size for file in {path, *outside}))
        onnx.load_external_data_for_model(model, str(path.parent))
        onnx.checker.check_model(model)
    except LimitError:
        raise
    except Exception as error:
        raise SetupError(
            f"{path} is damaged, or is no ONNX file ({describe(error):.200})."
        ) from error
    reason = "an ONNX file has no distribution over actions"
    return Bundle(
        Description(algorithm="ONNX", deterministic_because=reason), model.SerializeToString()
    )
