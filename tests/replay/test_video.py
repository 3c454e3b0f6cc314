"""Filming needs no screen, and falls back on plots."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from policyfuzz_services.simulation.workers import camera
from tests.support.toys import line, named


def last_panes(file):
    with Image.open(file) as video:
        video.seek(video.n_frames - 1)
        return np.split(np.asarray(video.convert("RGB")), 2, axis=1)


@pytest.fixture
def hopper(cli, monkeypatch):
    for variable in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(variable, raising=False)
    policies = ("--agent", named("push_three"), "--validator", named("rest_three"))
    cli("run", "--env=Hopper-v5", "--horizon=30", *policies, "--tests=6", "--force", "--out=out")


@pytest.mark.slow
def test_mujoco_is_filmed_without_a_screen_and_the_validator_outlasts_the_agent(cli, hopper):
    done = cli("replay", "out", "--video=v.gif", "--trust-code", "--json").json
    if done["remarks"]:
        pytest.skip(done["remarks"][0])
    for pane in last_panes("v.gif"):
        assert pane.shape[:2] == (320, 320)
        assert pane[40:].mean() > 30


@pytest.mark.slow
def test_without_opengl_plots_stand_in_and_say_what_to_install(cli, hopper, monkeypatch):
    # Without a screen, this one aborts its process.
    monkeypatch.setattr(camera, "_mujoco_back_ends", lambda: ["glfw"])
    assert "libosmesa6" in cli("replay", "out", "--video=v.gif", "--trust-code").stdout
    assert last_panes("v.gif")[0].shape[:2] == (320, 480)
    found = cli("triage", "out", "--trust-code", "--cases=10", "--json").json
    assert found["modes"][0]["picture"].endswith(".png")
    (notice,) = (notice for notice in found["notices"] if notice["code"] == "no-pictures")
    assert "libosmesa6" in notice["facts"]["cause"] and notice["severity"] == "information"


def test_an_environment_that_cannot_draw_is_plotted(cli):
    policies = {"agent": named("bold"), "validator": named("timid")}
    Path("c.json").write_text(json.dumps({"env": line(), "tests": 20, **policies}))
    cli("run", "c.json", "--strategy=random", "--force", "--out=out")
    assert "render_mode" in cli("replay", "out", "--video=v.gif", "--trust-code").stdout
    agent, validator = last_panes("v.gif")
    assert (agent != validator).any()
