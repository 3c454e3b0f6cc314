"""Scripts run unmodified: they are traced and steered exactly, and they do no harm."""

import textwrap
from pathlib import Path

import mujoco
import numpy as np
import onnx
import psutil
import pytest

from policyfuzz_services.domain.errors import EpisodeError, HangError, SetupError
from policyfuzz_services.robot.scripts.harness.commands import check_command, suggest_command
from policyfuzz_services.robot.scripts.harness.messages import Changes, ScriptEndedError
from policyfuzz_services.robot.scripts.harness.script import Script
from policyfuzz_services.robot.scripts.spec import ScriptSpec
from policyfuzz_services.robot.scripts.trace import Excitation
from tests.scripts.catalogue import STYLES

pytestmark = pytest.mark.slow

SCENE = """
<mujoco>
  <option timestep="0.01" gravity="0 0 0"/>
  <worldbody><body><freejoint name="root"/><geom size="0.1" mass="1"/></body></worldbody>
  <actuator><motor joint="root" gear="1 0 0 0 0 0"/><motor joint="root" gear="0 1 0 0 0 0"/>
    <motor joint="root" gear="0 0 1 0 0 0"/></actuator>
</mujoco>
"""
PRELUDE = """\
import sys, time
import mujoco, numpy as np, onnxruntime
m = mujoco.MjModel.from_xml_path("scene.xml")
d = mujoco.MjData(m)
session = onnxruntime.InferenceSession("policy.onnx", providers=["CUDAExecutionProvider"])
def policy(speeds):
    return session.run(None, {"obs": np.float32([[*speeds, *d.qvel[:3]]])})[0][0]
def advance(speeds=(0.5, 0, 0)):
    d.ctrl = policy(speeds)
    mujoco.mj_step(m, d, 2)
"""
FIRST_LINE = PRELUDE.count("\n") + 1
LOOP = "while True: advance()"
GAIN = 5.0


@pytest.fixture
def write(tmp_path):
    """Returns a function that writes a script for a ball whose policy tracks a velocity."""
    (tmp_path / "scene.xml").write_text(SCENE)
    weights = GAIN * np.vstack([np.eye(3), -np.eye(3)]).astype(np.float32)
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("MatMul", ["obs", "weights"], ["force"])],
        "policy",
        [onnx.helper.make_tensor_value_info("obs", onnx.TensorProto.FLOAT, [1, 6])],
        [onnx.helper.make_tensor_value_info("force", onnx.TensorProto.FLOAT, [1, 3])],
        [onnx.numpy_helper.from_array(weights, "weights")],
    )
    opsets = [onnx.helper.make_opsetid("", 17)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)
    onnx.save(model, tmp_path / "policy.onnx")

    def write(*parts, **keys):
        (tmp_path / "play.py").write_text(PRELUDE + "\n".join(map(textwrap.dedent, parts)))
        return ScriptSpec(file="play.py", folder=str(tmp_path), **keys)

    return write


def trace_script(spec, excitations):
    with Script(spec) as script:
        return script.trace(excitations)


def observed_speeds(trace):
    return trace.networks[-1].inputs["obs"][:, 0, :3]


def running_children():
    children = psutil.Process().children(recursive=True)
    return {child.pid for child in children if child.status() != psutil.STATUS_ZOMBIE}


@pytest.mark.parametrize("name", ["legged_gym", "playground", "gamepad_class", "tracking"])
def test_a_trace_is_exactly_what_the_script_does_alone(name, robots, alone):
    (trace,) = trace_script(ScriptSpec(**STYLES[name].script(robots)), [Excitation(calls=50)])
    expected, controls = alone(name), trace.before_substeps["ctrl"]
    assert np.array_equal(trace.at_calls["qpos"], expected["qpos"])
    assert np.array_equal(trace.actions, expected["actions"])
    assert np.array_equal(controls, expected["ctrl"][: len(controls)])
    assert trace.networks[-1].file == str(STYLES[name].policy(robots))
    assert trace.scene_file == str(robots / STYLES[name].robot / "scene.xml")


@pytest.mark.parametrize("forks", [True, False])
def test_live_episodes_follow_a_plain_loop(write, forks):
    spec = write("cmd = np.array([0, 0, 0])", "while True: advance(cmd)", command=["cmd"])
    commands, kick = np.array([[0.5, 0.25, 0], [1, 0, 0]]), np.array([0, 0, 1.0, 0, 0, 0])
    heavier = Changes(model={"body_mass": np.array([0, 2.0])}, set_constants=True)
    with Script(spec, forks=forks) as script:
        live = script.start([0, 1], commands=commands, changes={1: heavier})
        for step in range(6):
            live.call([0, 1], {"obs": live.inputs[0]["obs"] + [0.125, 0, 0, 0, 0, 0]})
            changes = {0: Changes(kick=kick)} if step == 2 else None
            live.step([0, 1], live.actions / 2, commands * (step < 3), changes)
        live.close()
    for row, mass in enumerate("12"):
        model = mujoco.MjModel.from_xml_string(SCENE.replace('mass="1"', f'mass="{mass}"'))
        data = mujoco.MjData(model)
        for step in range(6):
            data.ctrl = GAIN * (commands[row] * (step < 4) + [0.125, 0, 0] - data.qvel[:3]) / 2
            mujoco.mj_step(model, data, 2)
            data.qvel += kick * (step == 2 and row == 0)
        assert live.state["qpos"][row] == pytest.approx(data.qpos, abs=1e-7)
        assert live.state["qvel"][row] == pytest.approx(data.qvel, abs=1e-6)
    assert not live.was_moved.any()


def test_a_force_acts_though_the_script_clears_its_own(write):
    spec = write("while True: d.xfrc_applied[:] = 0; advance((0, 0, 0))")
    force = Changes(data={"xfrc_applied": np.array([[0.0] * 6, [3, 0, 0, 0, 0, 0]])})
    with Script(spec) as script:
        live = script.start([0], stops=(), changes={0: force})
        for _ in range(5):
            live.step([0], np.zeros((1, 3)))
        live.close()
    assert live.state["qvel"][0, 0] == pytest.approx(3 * 5 * 0.02)


def test_warm_up_calls_and_other_data_are_not_policy_steps(write):
    spec = write("""
        ghost = mujoco.MjData(m)
        d = mujoco.MjData(m)
        for _ in range(3): policy((9, 9, 9))
        mujoco.mj_step(m, ghost)
        policy((8, 8, 8))
        mujoco.mj_step(m, d, 5)
        while True:
            mujoco.mj_step1(m, d)
            d.ctrl = policy((0.5, 0, 0))
            mujoco.mj_step2(m, d)
        """)
    (trace,) = trace_script(spec, [Excitation(calls=3)])
    assert observed_speeds(trace)[:, 0].tolist() == [0.5] * 3
    assert trace.substep_of_call.tolist() == [5, 6, 7]
    assert trace.before_substeps["ctrl"][4:6, 0].tolist() == [0, 2.5]


def test_the_actor_is_found_among_torch_modules_on_cuda(write):
    spec = write("""
        import torch
        class Actor(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.last = torch.nn.Linear(5, 4), torch.nn.Linear(4, 3)
            def forward(self, speeds, latent):
                return latent, self.last(self.first(torch.cat([speeds, latent]))).tanh()
        actor, encoder = Actor().to("cuda:0"), torch.jit.script(torch.nn.Linear(3, 2)).cuda()
        critic = torch.nn.Linear(6, 3, device=torch.device("cuda"))
        while True:
            speeds = torch.tensor(d.qvel[:3], dtype=torch.float32, device="cuda")
            d.ctrl = actor.forward(speeds, latent=encoder.forward(speeds))[1].detach().cpu().numpy()
            critic(torch.zeros(6))
            mujoco.mj_step(m, d)
        """)
    (trace,) = trace_script(spec, [Excitation(calls=4, action_noise=0.1)])
    encoder, actor = trace.networks
    assert (encoder.kind, actor.kind) == ("torchscript", "module")
    assert np.array_equal(actor.inputs["latent"], encoder.outputs["0"])
    assert np.array_equal(trace.before_substeps["ctrl"], trace.actions)


COMMANDS = {
    "overwritten by a gamepad, and then scaled": (
        """
        import pygame
        pad = pygame.joystick.Joystick(0)
        cmd_scale = np.array([2, 2, 2])
        while True:
            for event in pygame.event.get(): sys.exit()
            cmd = np.array([pad.get_axis(axis) for axis in range(3)])
            cmd *= cmd_scale
            advance(cmd / 2)
        """,
        ["cmd"],
    ),
    "scalars that a thread overwrites": (
        """
        import pygame, threading
        from pynput import keyboard
        class cmd: vx, vy, dyaw = 0, 0, 0
        def listen():
            while True:
                with lock: cmd.vx = pygame.joystick.Joystick(0).get_axis(1)
                time.sleep(0.01)
        lock = threading.Lock()
        threading.Thread(target=listen).start()
        keyboard.Listener(on_press=print).start()
        while True:
            with lock: speeds = cmd.vx, cmd.vy, cmd.dyaw
            advance(speeds)
        """,
        ["cmd.vx", "cmd.vy", "cmd.dyaw"],
    ),
    "a line on the standard input": (
        """
        import select
        speeds = [0, 0, 0]
        while True:
            if select.select([sys.stdin], [], [], 5)[0]:
                speeds = [float(word) for word in sys.stdin.readline().split()]
            advance(speeds)
        """,
        ["stdin"],
    ),
}


@pytest.mark.parametrize("name", COMMANDS)
def test_the_command_is_found_and_given(write, name):
    text, variables = COMMANDS[name]
    assert suggest_command(write(text)) == variables
    excitation = Excitation(calls=3, commands={0: (0.5, 0.25, -1), 2: (0.75, 0, 0.125)})
    (trace,) = trace_script(write(text, command=variables), [excitation])
    expected = [[0.5, 0.25, -1], [0.5, 0.25, -1], [0.75, 0, 0.125]]
    assert observed_speeds(trace).tolist() == trace.commands.tolist() == expected


def test_a_variable_without_effect_is_refused(write):
    spec = write(
        "cmd = [0.5, 0, 0]; fixed = tuple(cmd)", "while 1: advance(fixed)", command=["cmd"]
    )
    with Script(spec) as script, pytest.raises(SetupError, match="`cmd`"):
        check_command(script)


@pytest.mark.parametrize(
    "loop",
    [
        "while time.time() - start < 0.5:\n    step()",
        "for _ in range(25):\n    step()",
        "while True:\n    step()\n    if d.time > 0.5: break",
    ],
)
def test_a_short_main_loop_goes_on_with_the_clock_of_the_simulation(write, loop):
    spec = write(
        """
        def step():
            begun = time.time()
            advance((begun - start, 1, 0))
            time.sleep(max(0, 0.02 - (time.time() - begun)))
        start = time.time()
        """,
        loop,
        "for _ in range(3): print('done')",
    )
    (trace,) = trace_script(spec, [Excitation(calls=60)])
    assert observed_speeds(trace)[:, 0] == pytest.approx(0.02 * np.arange(60), abs=1e-6)


def test_a_safety_stop_stays_in_force_when_the_duration_is_prolonged(write):
    spec = write("""
        fast_steps = 0
        while d.time < 0.5 and fast_steps < 2:
            advance()
            fast_steps += abs(d.qvel[1]) > 1
        """)
    with Script(spec) as script:
        (trace,) = script.trace([Excitation(calls=40, kicks={3: (0, 3, 0)})])
        assert len(trace.actions) == 40
        script.trace([Excitation(calls=50)], ignores_stops=False)
        live = script.start([0, 0], stops=())
        for _ in range(30):
            live.step([0, 1])
        live.step([0, 1], changes={1: Changes(kick=3 * np.eye(6)[1])})
        with pytest.raises(ScriptEndedError) as raised:
            for _ in range(3):
                live.step([0, 1])
        live.close()
    assert raised.value.rows == [1]


def test_a_stop_of_the_undisturbed_script_is_not_taken_for_a_duration(write):
    spec = write("while True:\n    advance()\n    if d.qpos[0] > 0.2: break")
    with Script(spec) as script, pytest.raises(ScriptEndedError):
        script.trace([Excitation(calls=100)], ignores_stops=False)


def test_episodes_draw_from_their_seeds_unless_the_script_has_its_own(write):
    spec = write("""
        import random
        generator = np.random.default_rng()
        random.seed(5)
        while True: advance((np.random.rand(), generator.random(), random.random()))
        """)
    traces = trace_script(spec, [Excitation(calls=2, seed=seed) for seed in (1, 2, 1)])
    first, other, again = map(observed_speeds, traces)
    assert np.array_equal(first, again)
    # The first observation is built before the episode has a process of its own.
    assert (first == other)[1].tolist() == [False, False, True]


def test_a_script_cannot_undo_a_change_of_its_model_unseen(write):
    start = "mujoco.mj_step(m, d); m.body_mass[1] += 1"
    spec = write(start, "while True:\n    advance()\n    if d.time > 0.5: m.body_mass[1] = 2")
    with Script(spec) as script:
        changes = {0: Changes(model={"body_mass": np.array([0, 4.0])}, set_constants=True)}
        live = script.start([0], stops=(), changes=changes)
        live.step([0])
        assert live.state["qvel"][0, 0] == pytest.approx(0.02 * GAIN * 0.5 / 4)
        with pytest.raises(EpisodeError, match="body_mass"):
            for _ in range(40):
                live.step([0])


def test_files_are_changed_only_in_a_scratch_folder(write, tmp_path):
    (tmp_path / "old").mkdir()
    for name in ("notes.txt", "old/a.txt", "gone.txt"):
        (tmp_path / name).write_text("kept")
    (tmp_path / "helper.py").write_text("")
    np.savez(tmp_path / "motion.npz", speeds=np.arange(3000.0))
    spec = write("""
        import glob, os, pathlib, shutil, helper, imageio, matplotlib.pyplot as plt
        plt.matplotlib.use("TkAgg"); plt.figure(figsize=(1, 1)).savefig("plot.png")
        os.makedirs("logs/run"); np.save("logs/run/x.npy", [2.0])
        with open("notes.txt", "a") as notes: notes.write("!")
        os.rename("old", "new"); os.remove("gone.txt"); shutil.copy2("new/a.txt", "logs")
        pathlib.Path("outer.xml").write_text('<mujoco><include file="scene.xml"/></mujoco>')
        mujoco.mj_saveLastXML("saved.xml", mujoco.MjModel.from_xml_path("outer.xml"))
        imageio.get_writer("video.mp4").append_data(mujoco.Renderer(m).render())
        assert open("notes.txt").read() == "kept!" and np.load("logs/run/x.npy")[0] == 2
        assert sorted(glob.glob("*/*.txt")) == [os.path.join(f, "a.txt") for f in ("logs", "new")]
        assert not os.path.exists("gone.txt") and "gone.txt" not in os.listdir()
        shutil.rmtree("new")
        np.savetxt("table.txt", [1.0]); np.ones(2).tofile("raw"); np.savez("arrays.npz", a=[1])
        assert np.loadtxt("table.txt") == 1
        motion = np.load("motion.npz")
        while True:
            advance((motion["speeds"][1], os.path.getsize("notes.txt"), 0))
            with open("notes.txt", "a") as notes: notes.write("!")
        """)

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before = contents()
    traces = trace_script(spec, [Excitation(calls=2)] * 2)
    assert contents() == before
    assert [observed_speeds(trace).tolist() for trace in traces] == [[[1, 5, 0], [1, 6, 0]]] * 2
    assert {"play.py", "helper.py", "motion.npz"} <= {Path(f).name for f in traces[0].files_read}


def test_a_failure_in_an_episode_names_its_line_and_leaves_nothing_behind(write):
    spec = write("""\
        while True:
            if d.qvel[3] > 0: raise ValueError("too fast")
            if d.qvel[4] > 0: sys.exit(3)
            while d.qvel[5] > 0: pass
            if d.qvel[2] > 0: mujoco.mj_resetData(m, d)
            advance()
        """)
    before = running_children()
    with Script(spec, step_timeout=2) as script:

        def kick(axis):
            live = script.start([0, 0], stops=())
            live.step([0, 1], changes={1: Changes(kick=np.eye(6)[axis])})
            return live

        for line, error in enumerate([EpisodeError, ScriptEndedError, HangError], start=1):
            with pytest.raises(error, match=rf"play\.py, line {FIRST_LINE + line}") as raised:
                kick(2 + line)
            assert raised.value.rows == [1]
        live = kick(2)
        live.close()
        assert live.was_moved.tolist() == [False, True]
    assert running_children() <= before


REFUSED = {
    "from training import GAIN\nadvance((GAIN * 2, 0, 0))": r"value of training\.GAIN",
    "import training\nif training.MODE == 'walk': pass": r"value of training\.MODE",
    "import terrain\nterrain.add(m)": "--unneeded terrain",
    "from training.utils import *\nrotate(1)": "NameError.*installed: training",
    "import rclpy\nrclpy.spin(advance)": "installed: rclpy",
    "from argparse import *\np = ArgumentParser()\np.add_argument('gait')\np.parse_args()": "gait",
    "while True: mujoco.mj_step(m, d)": "without calling its policy",
    "import io; io.FileIO('raw', 'w')": "scratch folder",
    "while True: time.sleep(1)": "never steps",
    "while True: policy((1, 0, 0)); mujoco.mj_step(m, d)": "moves the robot",
    "import os\nwhile True: advance((os.getpid(), 0, 0))": "differ",
    "r = mujoco.Renderer(m)\nwhile True: advance(r.render()[0, 0] + 1)": "pictures",
}


@pytest.mark.parametrize("text", REFUSED)
def test_a_script_that_cannot_be_tested_is_refused(write, text):
    with pytest.raises(SetupError, match=REFUSED[text]):
        Script(write(text))


def test_the_value_of_an_unneeded_module_is_never_made_up(write):
    spec = write(
        """
        from training.envs import Config, GAIN, register
        class Mine(Config): pass
        @register
        def speed(): return 0.5 if d.time < 1 else GAIN * 0.5
        while True: advance((speed(), 0, 0))
        """,
        unneeded_modules=["training"],
    )
    with Script(spec) as script:
        assert observed_speeds(script.outline)[0, 0] == 0.5
        with pytest.raises(SetupError, match=r"training\.envs\.GAIN"):
            script.trace([Excitation(calls=100)], ignores_stops=False)


def test_modules_that_are_not_installed_are_passed_over_unless_the_script_has_a_fallback(
    write, tmp_path
):
    (tmp_path / "training.py").write_text("import simulator.api as api\nHALF_TURN = api.pi / 2")
    (tmp_path / "optional.py").write_text("import accelerator")
    spec = write(
        """
        import importlib.util, training
        try:
            import optional
            speed = 0.25
        except ImportError:
            speed = 0.5
        while True: advance((speed, bool(importlib.util.find_spec("probed")), 0))
        """
    )
    with Script(spec) as script:
        assert script.survey.missing_modules == ["simulator"]
        assert observed_speeds(script.outline)[0].tolist() == [0.5, 0, 0]


def test_a_simulation_may_run_in_a_thread(write):
    spec = write(
        "import threading", f"def run():\n    {LOOP}", "threading.Thread(target=run).start()"
    )
    (trace,) = trace_script(spec, [Excitation(calls=3)])
    assert trace.substep_of_call.tolist() == [0, 2, 4]
