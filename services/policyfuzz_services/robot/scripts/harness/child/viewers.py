"""Replaces viewers, renderers and video writers by ones that show nothing and never close."""

from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.robot.scripts.harness.child.control import Control
from policyfuzz_services.robot.scripts.harness.child.imports import Imports, do_nothing, patch
from policyfuzz_services.robot.scripts.harness.child.stand_ins import Idle

_MOST_GEOMS = 10_000
_WRITERS = {
    "cv2": ("VideoWriter", "VideoWriter_fourcc", "imshow", "imwrite", "namedWindow",
            "destroyAllWindows"),
    "imageio": ("get_writer", "mimsave", "mimwrite", "imwrite", "imsave"),
    "imageio.v2": ("get_writer", "mimsave", "mimwrite", "imwrite", "imsave"),
    "imageio.v3": ("imwrite",),
    "mediapy": ("VideoWriter", "write_video", "write_image", "show_video", "show_image"),
}  # fmt: skip


def _inert(name: str) -> Idle:
    """Returns an object that accepts any use."""
    return Idle(name, {}, do_nothing)


class _Window:
    """What viewers and renderers share. A method that is not here does nothing."""

    control: Control
    is_alive = True

    def __init__(self, model: Any, data: Any = None, *_: Any, **keywords: Any) -> None:
        self.model = self.m = model
        self.data = self.d = data
        self.cam = mujoco.MjvCamera()
        self.opt = self.vopt = mujoco.MjvOption()
        self.perturb = self.pert = mujoco.MjvPerturb()
        self.viewport = mujoco.MjrRect(
            0, 0, keywords.get("width") or 64, keywords.get("height") or 48
        )
        self._paused = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, value := _inert(name))
        return value

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def user_scn(self) -> Any:
        """A real scene, since scripts hand its geoms to MuJoCo."""
        return mujoco.MjvScene(self.model, _MOST_GEOMS)

    scn = scene = property(lambda self: self.user_scn)

    def is_running(self) -> bool:
        """Whether the script has not closed the window."""
        return self.is_alive

    def close(self) -> None:
        """Marks the window as closed."""
        self.is_alive = False

    def lock(self) -> Any:
        """Returns a context that locks nothing."""
        return nullcontext()

    sync = render = do_nothing

    def read_pixels(self, *_: Any, depth: bool = False, **__: Any) -> Any:
        """Returns a blank picture, and perhaps its depths."""
        picture = self._picture(np.uint8, 3)
        return (picture, self._picture(np.float32)) if depth else picture

    def _picture(self, dtype: type, *channels: int) -> Array:
        """Returns a picture of one colour, by which a policy that looks at it is found out."""
        self.control.has_rendered = True
        shape = self.viewport.height, self.viewport.width, *channels
        return np.broadcast_to(np.array(self.control.brightness, dtype), shape).copy()


class _Renderer(_Window):
    """Takes the place of `mujoco.Renderer`."""

    def __init__(self, model: Any, height: int = 240, width: int = 320, *_: Any, **__: Any) -> None:
        super().__init__(model, height=height, width=width)
        self.height, self.width, self._gives_depth = height, width, False

    def enable_depth_rendering(self) -> None:
        """Makes `render` return depths."""
        self._gives_depth = True

    def disable_depth_rendering(self) -> None:
        """Makes `render` return colours."""
        self._gives_depth = False

    def update_scene(self, *_: Any, **__: Any) -> None:
        """Drops the geoms that the script has added."""
        self.scene.ngeom = 0

    def render(self, *_: Any, **__: Any) -> Any:
        """Returns a blank picture."""
        return self._picture(np.float32) if self._gives_depth else self._picture(np.uint8, 3)


def _launch_passive(model: Any, data: Any, **_: Any) -> _Window:
    """Returns a viewer, after the forward pass that MuJoCo's own makes."""
    mujoco.mj_forward(model, data)
    return _Window(model, data)


def _launch(model: Any = None, data: Any = None, *, loader: Any = None, **_: Any) -> None:
    """Steps the simulation for ever, as the viewer with its own physics loop does."""
    if loader:
        model, data = loader()[:2]
    data = mujoco.MjData(model) if data is None else data
    while True:
        mujoco.mj_step(model, data)


def _read_pixels(rgb: Any, depth: Any, *_: Any, **__: Any) -> None:
    """Fills the buffers of `mjr_readPixels` with a blank picture."""
    _Window.control.has_rendered = True
    for pixels in (rgb, depth):
        if pixels is not None:
            pixels[...] = _Window.control.brightness


def _empty_scene(*args: Any, **keywords: Any) -> None:
    """Takes the place of `mjv_updateScene`."""
    (keywords.get("scn") or args[-1]).ngeom = 0


def _patch_writers(names: tuple[str, ...], module: Any) -> None:
    """Replaces a module's functions that show or write pictures."""
    patch(module, **{name: _inert(name) for name in names})


def install(control: Control, imports: Imports) -> None:
    """Replaces all that would open a window or encode a video."""
    _Window.control = control
    members = {
        "launch_passive": _launch_passive,
        "launch": _launch,
        "launch_from_path": lambda path: _launch(mujoco.MjModel.from_xml_path(path)),
        "Handle": _Window,
        "MujocoViewer": _Window,
        "Renderer": _Renderer,
    }
    for module in ("mujoco.viewer", "mujoco.renderer", "mujoco_viewer"):
        imports.replace(module, lambda name: members.get(name.rpartition(".")[2], _inert(name)))
    # Many scripts rely on some other module having imported it.
    __import__("mujoco.viewer")
    drawing = {name: _inert(name) for name in dir(mujoco) if name.startswith("mjr_")}
    patch(mujoco, **drawing | {"mjr_readPixels": _read_pixels}, mjv_updateScene=_empty_scene)
    patch(
        mujoco, Renderer=_Renderer, GLContext=_inert("GLContext"), MjrContext=_inert("MjrContext")
    )
    for module, names in _WRITERS.items():
        imports.after(module, partial(_patch_writers, names), is_optional=True)
    imports.after("cv2", lambda cv2: patch(cv2, waitKey=lambda *_: -1))
    imports.after("matplotlib", lambda matplotlib: patch(matplotlib, use=do_nothing))
    imports.after(
        "matplotlib.pyplot", lambda pyplot: patch(pyplot, show=do_nothing, pause=do_nothing)
    )
