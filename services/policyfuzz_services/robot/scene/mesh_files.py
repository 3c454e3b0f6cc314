"""Tells which mesh and texture files MuJoCo can read, and converts text STL, which it cannot."""

import re

import numpy as np

ABSENT_SUFFIX = ".absent"
"""The suffix of a packed file that stands for a mesh, and holds the reason why that is absent."""
READABLE_MESHES = (".stl", ".obj")
_UNREADABLE = {
    *(".dae", ".glb", ".gltf", ".fbx", ".ply", ".3ds", ".wrl", ".vtk", ".mesh"),
    *(".jpg", ".jpeg", ".bmp", ".tga"),
}
_MAX_STL_FACES = 200_000
_STL_HEADER = 80
_STL_FACE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attributes", "<u2")])
_STL_VERTEX = re.compile(rb"vertex\s+(\S+)\s+(\S+)\s+(\S+)")


def is_unreadable_format(suffix: str) -> bool:
    """Whether a file's suffix is that of a usual format for which MuJoCo has no reader."""
    return suffix.lower() in _UNREADABLE


def binary_stl(data: bytes) -> bytes:
    """Returns an STL file in the binary form, or raises `ValueError` with what is wrong with it."""
    count = int.from_bytes(data[_STL_HEADER : _STL_HEADER + 4], "little")
    # A binary file may also begin with `solid`, so only its length tells the two forms apart.
    if len(data) != _STL_HEADER + 4 + count * _STL_FACE.itemsize:
        try:
            corners = np.array(_STL_VERTEX.findall(data), np.float32).reshape(-1, 3, 3)
        except ValueError:
            raise ValueError("is damaged") from None
        faces = np.zeros(count := len(corners), _STL_FACE)
        faces["corners"] = corners
        data = bytes(_STL_HEADER) + count.to_bytes(4, "little") + faces.tobytes()
    if not count:
        raise ValueError("is empty or damaged")
    if count > _MAX_STL_FACES:
        raise ValueError(f"has over {_MAX_STL_FACES:,} faces, which MuJoCo reads only from OBJ")
    return data
