"""Gives a URDF's links the masses that it states, in a form that MuJoCo accepts."""

from typing import Any

import numpy as np

from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.robot.scene.notices import INERTIA_REPAIRED, MASS_GUESSED, first_few

# For a link that only joins two joints. MuJoCo moves no body without mass.
_DUMMY_MASS, _LEAST_INERTIA = 1e-4, 1e-9
_NEGLIGIBLE_SHARE = 0.01
_MATRIX = np.array([[0, 3, 4], [3, 1, 5], [4, 5, 2]])
"""The place of each element of an inertia matrix in MuJoCo's `fullinertia`."""


def settle_masses(spec: Any) -> list[Notice]:
    """Repairs the masses and inertias of a URDF, and returns notices about those that matter."""
    bodies, notices = spec.worldbody.find_all("body"), []
    if guessed := [body.name for body in bodies if body.joints and not _settle_mass(body)]:
        notices.append(MASS_GUESSED(links=first_few(guessed)))
    repaired = [body for body in bodies if _repair_inertia(body)]
    least_mass = _NEGLIGIBLE_SHARE * sum(body.mass for body in bodies)
    # A slip in one number can give a light link a large inertia.
    least_inertia = _NEGLIGIBLE_SHARE * sum(map(_moment_sum, bodies))
    if large := [b.name for b in repaired if b.mass > least_mass or _moment_sum(b) > least_inertia]:
        notices.append(INERTIA_REPAIRED(links=first_few(large)))
    return notices


def _settle_mass(link: Any) -> bool:
    """Leaves a moving link with only its stated mass, and returns False if it has just a shape.

    In URDF a link with no `<inertial>` has no mass, while MuJoCo would give it that of its shape.
    """
    welded = [link]
    for body in welded:
        welded += [child for child in body.bodies if not child.joints]
    shapes = [g for body in welded if not body.explicitinertial for g in body.geoms if g.contype]
    if any(body.mass > 0 for body in welded):
        for geom in shapes:
            geom.density = 0
    elif shapes:
        return False
    else:
        link.explicitinertial, link.ipos, link.mass = True, [0, 0, 0], _DUMMY_MASS
    return True


def _moment_sum(body: Any) -> float:
    """Returns the sum of a body's principal moments of inertia."""
    moments = body.inertia if np.isnan(body.fullinertia[0]) else body.fullinertia[:3]
    return float(moments.sum())


def _repair_inertia(body: Any) -> bool:
    """Raises principal moments that are not positive, and returns whether the inertia is invalid.

    A dummy link often has the same tiny number in all six places, or zeros. The compiler itself
    balances moments that break the triangle inequality.
    """
    if not body.explicitinertial:
        return False
    if np.isnan(body.fullinertia[0]):
        is_point = body.mass > 0 and not body.inertia.any()
        if is_point:
            body.inertia = [_LEAST_INERTIA] * 3
        return bool(is_point and body.joints)
    moments, axes = np.linalg.eigh(body.fullinertia[_MATRIX])
    if moments[0] < _LEAST_INERTIA:
        matrix = axes * moments.clip(min=_LEAST_INERTIA) @ axes.T
        body.fullinertia = matrix[[0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]]
    return bool(moments[0] <= 0 or moments[0] + moments[1] < moments[2])
