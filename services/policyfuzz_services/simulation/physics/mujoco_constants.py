"""Keeps up to date what MuJoCo derives from a model's masses and geometry."""

import threading
from typing import Any

import mujoco

from policyfuzz_services.simulation.environments.gymnasium.path_syntax import parse_path

# Releases that do not list the inputs of mj_setConst derive less.
_SOURCES = frozenset(
    getattr(mujoco.MjModel, "_setconst_inputs", None)
    or (
        *("qpos0", "body_pos", "body_quat", "body_ipos", "body_iquat", "body_mass", "body_inertia"),
        *("jnt_pos", "jnt_axis", "dof_armature", "actuator_gear", "site_pos", "site_quat"),
    )
)
_scratch = threading.local()


def needs_constants(path: str) -> bool:
    """Whether the attribute at `path` is one from which MuJoCo derives others."""
    return any(step.text in _SOURCES for step in parse_path(path))


def spare_data(model: Any) -> Any:
    """Returns data for the model that no episode uses."""
    sizes = (model.nbuffer, model.narena, model.names)
    if getattr(_scratch, "sizes", None) != sizes:
        _scratch.sizes, _scratch.data = sizes, mujoco.MjData(model)
    return _scratch.data


def set_constants(model: Any) -> None:
    # On spare data, since it overwrites the pose. It would also move the camera of a video.
    view = model.stat.extent, model.stat.center.copy(), model.stat.meansize
    mujoco.mj_setConst(model, spare_data(model))
    model.stat.extent, model.stat.center, model.stat.meansize = view
