"""The scripts in styles/: how each is run, and the adapter that its author would write by hand."""

import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ruamel.yaml import YAML

FOLDER = Path(__file__).parent / "styles"


@dataclass(frozen=True, kw_only=True)
class Style:
    """One script, and the public robot that it runs."""

    name: str
    robot: str
    arguments: tuple[str, ...] = ("{}",)
    """Its command line, with {} for the robot's folder."""
    command: tuple[str, ...] = ()
    """The variable that holds its speed command, or one for each speed."""
    own_command: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """The command that it gives while nobody touches a key or a stick."""
    command_edit: tuple[str, str] | None = None
    """The text that its author would replace to fix another command, and the replacement."""
    unneeded_modules: tuple[str, ...] = ()

    @property
    def file(self):
        return FOLDER / f"{self.name}_style.py"

    def args(self, robots):
        """Returns its command-line arguments, given the folder of all robots."""
        return [argument.format(robots / self.robot) for argument in self.arguments]

    def script(self, robots):
        """Returns the keys of its `env.script`."""
        return {
            "file": str(self.file),
            "args": self.args(robots),
            "folder": str(FOLDER),
            "command": list(self.command),
            "unneeded_modules": list(self.unneeded_modules),
        }

    def adapter(self, robots):
        """Returns the keys of a correct `env.robot`; None if no adapter can express the script."""
        keys = YAML(typ="safe").load(FOLDER / "adapters.yaml").get(self.name)
        return keys and {"scene": str(robots / self.robot / "scene.xml"), **keys}

    def policy(self, robots):
        """Returns the file that it loads. The style `history` changes the weights in that."""
        return next((robots / self.robot).glob("policy.*"))

    def run_alone(self, robots, calls, command=None):
        """Returns the arrays that alone.py records, in a copy that may have another command."""
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(shutil.copytree(FOLDER, Path(temporary, "styles")))
            if command is not None:
                self._fix_command(folder / self.file.name, command)
            program = [sys.executable, FOLDER.parent / "alone.py", "out.npz", str(calls)]
            program += [folder / self.file.name, *self.args(robots)]
            ran = subprocess.run(program, cwd=folder, capture_output=True, text=True)
            assert ran.returncode == 0, ran.stderr
            with np.load(folder / "out.npz") as arrays:
                return dict(arrays)

    def _fix_command(self, file, command):
        """Edits a copy of the script so that it always gives this command."""
        old, new = self.command_edit
        source = file.read_text(encoding="utf-8")
        assert source.count(old) == 1
        file.write_text(source.replace(old, new.format(list(map(float, command)))), "utf-8")


_STYLES = [
    Style(
        name="legged_gym",
        robot="unitree_g1",
        command=("cmd",),
        own_command=(0.5, 0.0, 0.0),
        command_edit=('config["cmd_init"]', "{}"),
    ),
    Style(
        name="humanoid_gym",
        robot="booster_t1",
        arguments=("--robot", "{}"),
        command=("cmd.vx", "cmd.vy", "cmd.dyaw"),
        own_command=(0.4, 0.0, 0.0),
        command_edit=("    dyaw = 0.0", "    vx, vy, dyaw = {}"),
    ),
    Style(
        name="playground",
        robot="playground_go1",
        command=("self._gamepad.get_command()",),
        command_edit=("self._gamepad.get_command()", "{}"),
    ),
    Style(
        name="gamepad_class",
        robot="deeprobotics_m20",
        command=("self.command",),
        command_edit=("self.gamepad.axes() * self.max_command", "np.array({})"),
        unneeded_modules=("isaacgym", "wheeled_gym"),
    ),
    Style(
        name="history",
        robot="booster_t1",
        command=("state['velocity']",),
        own_command=(0.3, 0.0, 0.1),
        command_edit=("[0.3, 0.0, 0.1]", "{}"),
    ),
    Style(
        name="tracking",
        robot="g1_spinkick",
        arguments=("--xml", "{}/scene.xml", "--policy", "{}/policy.onnx"),
    ),
    Style(
        name="estimator",
        robot="playground_go1",
        command=("vx", "vy", "yaw_rate"),
        own_command=(0.6, 0.0, 0.0),
        command_edit=("= args.speed", "= {}"),
    ),
    Style(name="hand", robot="leap_hand"),
]
STYLES = {style.name: style for style in _STYLES}
