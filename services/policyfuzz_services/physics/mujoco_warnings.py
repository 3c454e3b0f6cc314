"""Turns MuJoCo's warnings into errors of the episodes that caused them.

After a warning MuJoCo resets the state, zeroes the controls or drops contacts, and goes on. What
follows says nothing about the agent.
"""

import logging

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import UnstableError

_log = logging.getLogger(__name__)
_BLEW_UP = "The simulation blew up; lower the time step, the gains or the disturbances."
_FULL = "MuJoCo ran out of memory for contacts; raise <size memory> in the model's file."
_MESSAGES = {
    "mjWARN_BADCTRL": (
        "MuJoCo calls the simulation unstable, since a control is not finite or is beyond 1e10; "
        "clip the agent's actions."
    ),
    "mjWARN_INERTIA": "MuJoCo finds the inertia matrix singular; give every moving body a mass.",
    "mjWARN_CONTACTFULL": _FULL,
    "mjWARN_CNSTRFULL": _FULL,
    "mjWARN_BADQPOS": _BLEW_UP,
    "mjWARN_BADQVEL": _BLEW_UP,
    "mjWARN_BADQACC": _BLEW_UP,
}
_KINDS = [getattr(mujoco.mjtWarning, name).value for name in _MESSAGES]
_DIVERGING_SPEED = 2_000.0
"""The speed from which a simulation counts as diverging, in m/s or rad/s."""


def log_warnings() -> None:
    """Sends MuJoCo's warnings to the debug log, in place of the terminal and MUJOCO_LOG.TXT."""
    if mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(lambda text: _log.debug("MuJoCo: %s", text))


def refuse_warnings(rows: Array, counts: Array) -> None:
    """Raises `UnstableError` if an episode has a warning. `counts` has a column for each kind."""
    warned = counts[:, _KINDS] > 0
    for column, message in enumerate(_MESSAGES.values()):
        if warned[:, column].any():
            raise UnstableError(message, rows[warned[:, column]].tolist())


def refuse_diverging_speeds(rows: Array, velocities: Array) -> None:
    """Raises `UnstableError` for speeds that no machine reaches.

    A simulation that diverges may topple its robot some steps before MuJoCo warns.
    """
    is_diverging = ~(np.abs(velocities).max(axis=1) < _DIVERGING_SPEED)
    if is_diverging.any():
        raise UnstableError(_BLEW_UP, rows[is_diverging].tolist())
