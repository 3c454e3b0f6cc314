"""The code and the libraries that a spec runs with now, and how they differ from a manifest's."""

import importlib.metadata
import platform
from collections.abc import Iterator
from contextlib import suppress

from policyfuzz_services.domain.code_names import looks_like_code
from policyfuzz_services.domain.spec import PolicySpec, ResolvedSpec
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.runtime.code import CodeAccess
from policyfuzz_services.runtime.code_hashes import CodeHashes

_LIBRARIES = (
    "policyfuzz",
    "numpy",
    "onnxruntime",
    "gymnasium",
    "torch",
    "box2d",
    "numba",
    "mujoco",
    "cmaes",
)


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "machine": platform.machine()}
    for library in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    return versions


def as_of_now(manifest: Manifest, access: CodeAccess) -> Manifest:
    """Returns the manifest with the versions and the code that its spec would run with now."""
    # A server runs no code of its clients, so it opens no file that they name either.
    hashes = CodeHashes([] if access.on_server else _code_names(manifest.spec), access.live)
    return manifest.replace(versions=hashes.libraries | library_versions(), code=hashes.code)


def changed_code(manifest: Manifest, access: CodeAccess, agent_only: bool = False) -> list[str]:
    """Returns the user's modules and live objects that differ from those in the manifest.

    A release that recorded no code shows no change.
    """
    if not manifest.code or access.on_server:
        return []
    spec = manifest.spec
    names = policy_code_names(spec.agent) if agent_only else _code_names(spec)
    return _differing(manifest.code, CodeHashes(names, access.live).code)


def changes(manifest: Manifest, access: CodeAccess) -> list[str]:
    """Returns the names of the code and the libraries that differ from those in the manifest."""
    now = as_of_now(manifest, access)
    before = manifest.versions
    libraries = [name for name, then in before.items() if now.versions.get(name, then) != then]
    return [*_differing(manifest.code, now.code), *libraries]


def policy_code_names(policy: PolicySpec) -> list[str]:
    source = [policy.source] if looks_like_code(policy.source) else []
    return [*source, *(wrapper.name for wrapper in policy.wrappers)]


def _differing(stored: dict[str, str], now: dict[str, str]) -> list[str]:
    """Returns the names whose hashes differ; none if no hashes were stored."""
    return [name for name in now if stored.get(name) != now[name]] if stored else []


def _code_names(spec: ResolvedSpec) -> Iterator[str]:
    env = spec.env
    terms = env.robot.observation if env.robot else []
    names = [env.name, env.descriptor, env.crash and env.crash.function]
    names += [*(wrapper.name for wrapper in env.wrappers), *(term.function for term in terms)]
    names += [name for policy in spec.policies for name in policy_code_names(policy)]
    return (name for name in names if name and ":" in name)
