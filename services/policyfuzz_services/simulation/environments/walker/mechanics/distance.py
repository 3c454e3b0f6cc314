"""The distance between a body and a piece of the ground, by Gilbert, Johnson and Keerthi's method.

It looks for the point nearest to the origin among the differences of the two shapes' points. A
*simplex* of up to three differences of corners moves toward it.
"""

from policyfuzz_services.simulation.environments.walker.mechanics.plane import (
    EPSILON,
    HALF,
    ONE,
    TWO,
    ZERO,
    Pose,
    Real,
    Record,
    compiled,
    cross,
    dot,
    inlined,
    length,
    negated,
    right_of,
    scaled,
    to_world,
)
from policyfuzz_services.simulation.environments.walker.mechanics.shapes import farthest_corner
from policyfuzz_services.simulation.environments.walker.mechanics.state import (
    INDEX,
    REAL,
    VECTOR,
    record,
)

_MOST_ITERATIONS = 20

_VERTEX = record(ground=INDEX, body=INDEX, on_body=VECTOR, difference=VECTOR, weight=REAL)
SIMPLEX = record(count=INDEX, size=REAL, vertices=(_VERTEX, 3))


@compiled
def distance(simplex: Record, ground: Record, shape: Record, pose: Pose) -> Real:
    """Starts from the simplex of the last call, if it has any vertex, and leaves the nearest."""
    vertices = simplex.vertices
    for index in range(simplex.count):
        _locate(vertices[index], ground, shape, pose)
    size = _size(simplex)
    has_changed = size < HALF * simplex.size or TWO * simplex.size < size or size < EPSILON
    if not simplex.count or (simplex.count > 1 and has_changed):
        simplex.count, vertices[0].ground, vertices[0].body = 1, 0, 0
        _locate(vertices[0], ground, shape, pose)
    for _ in range(_MOST_ITERATIONS):
        tried = 0
        for index in range(simplex.count):
            tried |= _bit(vertices[index])
        if simplex.count == 2:
            _nearest_on_segment(simplex)
        elif simplex.count == 3:
            _nearest_on_triangle(simplex)
        if simplex.count == 3:
            return ZERO
        direction = negated(vertices[0].difference)
        if simplex.count == 2:
            along = vertices[1].difference - vertices[0].difference
            is_left = cross(along, direction) > ZERO
            direction = negated(right_of(along)) if is_left else right_of(along)
        if dot(direction, direction) < EPSILON * EPSILON:
            break
        new = vertices[simplex.count]
        new.ground = farthest_corner(ground, negated(direction))
        new.body = farthest_corner(shape, pose[1].conjugate() * direction)
        if tried & _bit(new):
            break
        _locate(new, ground, shape, pose)
        simplex.count += 1
    simplex.size, first, second = _size(simplex), vertices[0], vertices[1]
    if simplex.count == 1:
        return length(first.difference)
    on_ground = scaled(first.weight, ground.corners[first.ground])
    on_ground += scaled(second.weight, ground.corners[second.ground])
    return length(
        on_ground - (scaled(first.weight, first.on_body) + scaled(second.weight, second.on_body))
    )


@inlined
def _bit(vertex: Record) -> int:
    return 1 << int(8 * vertex.ground + vertex.body)


@compiled
def _locate(vertex: Record, ground: Record, shape: Record, pose: Pose) -> None:
    vertex.on_body = to_world(pose, shape.corners[vertex.body])
    vertex.difference = vertex.on_body - ground.corners[vertex.ground]


@inlined
def _size(simplex: Record) -> Real:
    vertices = simplex.vertices
    return length(vertices[0].difference - vertices[1].difference) if simplex.count == 2 else ZERO


@inlined
def _weights(simplex: Record, first: int, second: int) -> tuple[Real, Real]:
    """Of the two vertices, for the point of their line nearest to the origin; not normalised."""
    a, b = simplex.vertices[first].difference, simplex.vertices[second].difference
    return dot(b, b - a), -dot(a, b - a)


@inlined
def _keep_one(simplex: Record, vertex: int) -> None:
    simplex.count, simplex.vertices[0] = 1, simplex.vertices[vertex]


@inlined
def _keep_two(simplex: Record, first: Real, second: Real) -> None:
    scale = ONE / (first + second)
    simplex.count = 2
    simplex.vertices[0].weight, simplex.vertices[1].weight = first * scale, second * scale


@compiled
def _nearest_on_segment(simplex: Record) -> None:
    first, second = _weights(simplex, 0, 1)
    if second <= ZERO or first <= ZERO:
        _keep_one(simplex, 0 if second <= ZERO else 1)
    else:
        _keep_two(simplex, first, second)


@compiled
def _nearest_on_triangle(simplex: Record) -> None:
    """Keeps the corner or the side in whose region the origin lies, or all if it lies within."""
    vertices = simplex.vertices
    a, b, c = vertices[0].difference, vertices[1].difference, vertices[2].difference
    ab, ac, bc = _weights(simplex, 0, 1), _weights(simplex, 0, 2), _weights(simplex, 1, 2)
    area = cross(b - a, c - a)
    if ab[1] <= ZERO and ac[1] <= ZERO:
        simplex.count = 1
    elif ab[0] > ZERO and ab[1] > ZERO and area * cross(a, b) <= ZERO:
        _keep_two(simplex, ab[0], ab[1])
    elif ac[0] > ZERO and ac[1] > ZERO and area * cross(c, a) <= ZERO:
        vertices[1] = vertices[2]
        _keep_two(simplex, ac[0], ac[1])
    elif ab[0] <= ZERO and bc[1] <= ZERO:
        _keep_one(simplex, 1)
    elif ac[0] <= ZERO and bc[0] <= ZERO:
        _keep_one(simplex, 2)
    elif bc[0] > ZERO and bc[1] > ZERO and area * cross(b, c) <= ZERO:
        vertices[0] = vertices[2]
        _keep_two(simplex, bc[1], bc[0])
