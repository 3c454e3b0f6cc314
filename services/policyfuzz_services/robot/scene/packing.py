"""Packs an MJCF or URDF scene with its includes and assets into one self-contained file."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.parsers import expat

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.errors import SetupError, describe, size_limit_error
from policyfuzz_services.robot.scene import mesh_files
from policyfuzz_services.robot.scene.urdf import URDF_ROOT, clean_urdf, mesh_places

MAIN_FILE = "scene.xml"
_FOLDERS = ("assetdir", "meshdir", "texturedir")
_NAMED_BY_FILE = ("mesh", "texture", "hfield", "skin")
_PACKED_NAME = re.compile(rf"{re.escape(MAIN_FILE)}|asset-\d+(\.[a-z0-9]+)?")
_MAX_INCLUDES = 200
_LFS_POINTER = b"version https://git-lfs"
_PLAIN_TEXTURE = {"builtin": "flat", "rgb1": "0.7 0.7 0.7", "width": "8", "height": "8"}
# MuJoCo's parser allows `--` in a comment, and space before the declaration.
_COMMENT = re.compile(rb"<!--.*?-->", re.DOTALL)


def pack_scene(path: Path, *assets: Path, only_in: Path | None = None) -> bytes:
    """Returns an MJCF or URDF scene with all its includes and assets as the bytes of one file.

    The same files give the same bytes, wherever they lie. A mesh or texture that is not where the
    scene says is taken from the folders `assets`, by its file name. One that cannot be had is
    marked as absent, since only compiling shows whether it matters. With `only_in`, nothing outside
    that folder is looked at.
    """
    packer = _Packer(assets, only_in)
    try:
        files = {MAIN_FILE: packer.pack_model(path), **packer.files}
    except RecursionError:
        raise SetupError(f"{path} includes itself, or is nested too deeply.") from None
    packed = safetensors.numpy.save({n: np.frombuffer(d, np.uint8) for n, d in files.items()})
    unpack_scene(packed, str(path))
    return packed


def is_scene(data: bytes) -> bool:
    """Whether uploaded bytes are a packed scene, and not a policy."""
    header = data[8 : 8 + min(int.from_bytes(data[:8], "little"), limits.MESSAGE_BYTES)]
    return f'"{MAIN_FILE}"'.encode() in header


def unpack_scene(data: bytes, name: str = "The scene") -> dict[str, bytes]:
    """Returns the files of a packed scene by name.

    It refuses a scene that could make MuJoCo read another file or load a plug-in.
    """
    if len(data) > limits.SCENE_BYTES + limits.MIB:
        raise size_limit_error(f"{name} is", len(data), limits.SCENE_BYTES)
    try:
        files = {key: array.tobytes() for key, array in safetensors.numpy.load(data).items()}
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise SetupError(f"{name} is damaged ({describe(error):.100}).") from error
    if MAIN_FILE not in files or not all(map(_PACKED_NAME.fullmatch, files)):
        raise SetupError(f"{name} is no scene that policyfuzz has packed.")
    attached = {}
    for key in (key for key in files if key.endswith(".xml")):
        root = parse_scene(files[key], name)
        attached[key] = [file for model in root.iter("model") if (file := model.get("file"))]
        for element in root.iter():
            _refuse_outside_references(element, files, name)
        # Written anew, so that MuJoCo cannot read anything into it that was not seen here.
        files[key] = ElementTree.tostring(root)
    _refuse_endless_attachments(attached, name)
    return files


def _refuse_endless_attachments(attached: dict[str, list[str]], name: str) -> None:
    """Raises `SetupError` if models attach each other in a loop, on which MuJoCo would crash."""
    loaded = [MAIN_FILE]
    for file in loaded:
        loaded += attached[file]
        if len(loaded) > _MAX_INCLUDES:
            raise SetupError(f"{name} attaches itself, or over {_MAX_INCLUDES:,} models.")


def _refuse_outside_references(element: Element, files: dict[str, bytes], name: str) -> None:
    """Raises `SetupError` if an XML element names a plug-in, or a file that is not in `files`."""
    if element.tag == "plugin" or "plugin" in element.attrib:
        raise SetupError(f"{name} uses a MuJoCo plug-in, which policyfuzz does not load.")
    named = [element.attrib[key] for key in _file_attributes(element)]
    is_model = element.tag == "model"
    if (
        element.tag == "include"
        or any(key in element.attrib for key in _FOLDERS)
        # An archive holds XML of its own, which is not checked here.
        or any(file.endswith(".mjz") for file in named)
        or any(file not in files or file.endswith(".xml") != is_model for file in named)
        or (is_model and element.get("content_type", "text/xml") != "text/xml")
    ):
        raise SetupError(f"In <{element.tag:.40}>, {name} names a file outside itself.")


def _file_attributes(element: Element) -> list[str]:
    """Returns the element's attribute names that refer to a file, such as `fileup`."""
    return [key for key, value in element.attrib.items() if key.startswith("file") and value]


def parse_scene(data: bytes, name: str) -> Element:
    """Parses MJCF or URDF as leniently as MuJoCo does, and raises `SetupError` for the rest."""
    # This parser knows no namespaces. Many a URDF uses a prefix that it does not declare.
    parser, builder = expat.ParserCreate(), ElementTree.TreeBuilder()
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    parser.CharacterDataHandler = builder.data
    try:
        text = _COMMENT.sub(lambda comment: b"\n" * comment[0].count(b"\n"), data)
        parser.Parse(text.lstrip(), True)
    except (expat.ExpatError, ValueError, LookupError) as error:
        raise SetupError(f"{name} is not XML: {error}.") from error
    if (root := builder.close()).tag not in ("mujoco", "mujocoinclude", URDF_ROOT):
        raise SetupError(f"{name} is neither MJCF nor URDF.")
    return root


class _UnusableFileError(SetupError):
    """A file is missing, or MuJoCo could not read it."""

    def __init__(self, path: str, problem: str) -> None:
        """`problem` continues a sentence about the file, and ends with advice after a semicolon."""
        super().__init__(f"The file {path} {problem}.")
        self.problem = problem


class _Packer:
    """Collects a scene's files under neutral names, within the limits on size and location."""

    def __init__(self, assets: Sequence[Path], only_in: Path | None) -> None:
        self._assets, self._only_in = assets, only_in
        self.files: dict[str, bytes] = {}
        self._names: dict[Path, str] = {}
        self._replaced: dict[Path, Path] = {}
        self._size = self._includes = 0

    def pack_model(self, path: Path) -> bytes:
        """Returns the XML of a model with its includes inlined, and collects its assets."""
        root = self._read_xml(path)
        if root.tag == URDF_ROOT:
            meshdir = clean_urdf(root, str(path))
            for mesh in root.iterfind("link/*/geometry/mesh"):
                stated = mesh.get("filename", "")
                places = mesh_places(stated, path.parent, meshdir, self._assets)
                mesh.set("filename", self._add_mesh(self._find_file(places), stated))
        else:
            self._collect_mjcf_assets(root, path)
        return bytes(ElementTree.tostring(root))

    def _collect_mjcf_assets(self, root: Element, path: Path) -> None:
        """Inlines the includes of an MJCF file, and renames its assets to their packed names."""
        origins = dict(self._inline_includes(root, path.parent, path.parent))
        compiler: dict[str, str] = {}
        for element in root.iter("compiler"):
            compiler |= element.attrib
            element.attrib = {k: v for k, v in element.attrib.items() if k not in _FOLDERS}
        absent_skins = []
        for element in root.iter():
            folder = ""
            if element.tag != "model":
                setting = "texturedir" if element.tag == "texture" else "meshdir"
                folder = compiler.get(setting, compiler.get("assetdir", "")).replace("\\", "/")
            try:
                for key in _file_attributes(element):
                    file = PurePosixPath(element.attrib[key].replace("\\", "/"))
                    if element.tag in _NAMED_BY_FILE and key == "file" and not element.get("name"):
                        element.set("name", file.stem)
                    file = PurePosixPath(file.name) if compiler.get("strippath") == "true" else file
                    source = self._find_file([path.parent / folder / file, origins[element] / file])
                    element.set(key, self._add_asset(element.tag, source, str(folder / file)))
            except _UnusableFileError:
                if element.tag == "texture":
                    kept = {k: v for k, v in element.attrib.items() if k in ("name", "type")}
                    element.attrib = kept | _PLAIN_TEXTURE
                elif element.tag == "skin":
                    absent_skins.append(element)
                else:
                    raise
        for parent in root.findall(".//skin/.."):
            parent[:] = [child for child in parent if child not in absent_skins]

    def _add_asset(self, tag: str, path: Path, stated: str) -> str:
        """Adds the file of an MJCF element, and returns its packed name."""
        if tag == "mesh":
            return self._add_mesh(path, stated)
        if tag in _NAMED_BY_FILE:
            path = self._readable_file(path)
        return self._add_file(path, tag == "model")

    def _add_mesh(self, path: Path, stated: str) -> str:
        """Adds a mesh, or else a file that says why it is absent, and returns the packed name."""
        try:
            return self._add_file(self._readable_file(path), is_model=False)
        except _UnusableFileError as error:
            name = self._names.setdefault(
                path, f"asset-{len(self.files)}{mesh_files.ABSENT_SUFFIX}"
            )
            self.files[name] = f"{stated[-120:]} {error.problem}".encode()
            return name

    def _readable_file(self, path: Path) -> Path:
        """Returns an asset's path, or that of the file which stands for it in the assets folder."""
        is_unreadable = mesh_files.is_unreadable_format(path.suffix)
        if self._exists(path) and not is_unreadable:
            return path
        names = (
            [path.stem + s for s in mesh_files.READABLE_MESHES] if is_unreadable else [path.name]
        )
        for substitute in [folder / name for folder in self._assets for name in names]:
            if not self._exists(substitute):
                continue
            if (first := self._replaced.setdefault(substitute, path)) != path:
                raise SetupError(
                    f"The scene names both {self._shown(first)} and {self._shown(path)} in two "
                    f"folders, and {self._shown(substitute)} cannot stand for both; rename one."
                )
            return substitute
        if is_unreadable:
            raise _UnusableFileError(
                self._shown(path),
                "has a format that MuJoCo cannot read; convert it to STL or OBJ under the same "
                "name, in a folder that env.robot.assets names",
            )
        advice = "if it lies elsewhere, name that folder as env.robot.assets"
        if self._assets:
            advice = "add it to the uploads" if self._only_in else "add it to env.robot.assets"
        raise _UnusableFileError(self._shown(path), f"is missing; {advice}")

    def _inline_includes(
        self, parent: Element, top: Path, folder: Path
    ) -> Iterator[tuple[Element, Path]]:
        """Replaces the includes, and yields each element with the folder of its own file."""
        yield parent, folder
        children = []
        for child in parent:
            if child.tag == "include":
                name = PurePosixPath(child.get("file", "").replace("\\", "/"))
                file = self._find_file([top / name, folder / name])
                if (included := self._read_xml(file)).tag == URDF_ROOT:
                    raise SetupError(f"MJCF cannot include the URDF {file}; name it as the scene.")
                yield from self._inline_includes(included, top, file.parent)
                children += list(included)
            else:
                yield from self._inline_includes(child, top, folder)
                children.append(child)
        parent[:] = children

    def _read_xml(self, path: Path) -> Element:
        """Reads and parses one MJCF file, counting it against the limit on includes."""
        self._includes += 1
        if self._includes > _MAX_INCLUDES:
            raise SetupError(f"{path} includes itself, or over {_MAX_INCLUDES:,} files.")
        return parse_scene(self._read(path), str(path))

    def _add_file(self, path: Path, is_model: bool) -> str:
        """Adds an asset or an attached model to `files` once, and returns its packed name."""
        if path not in self._names:
            suffix = ".xml" if is_model else path.suffix.lower()
            data = self.pack_model(path) if is_model else self._read(path)
            try:
                data = mesh_files.binary_stl(data) if suffix == ".stl" else data
            except ValueError as error:
                raise _UnusableFileError(self._shown(path), f"{error}; export it again") from None
            self._names[path] = name = f"asset-{len(self.files)}{suffix}"
            self.files[name] = data
        return self._names[path]

    def _read(self, path: Path) -> bytes:
        """Returns a file's bytes, or raises if it is forbidden, missing or too large."""
        if not self._is_allowed(path):
            raise SetupError(f"The scene names {path.name}, which is not among its files.")
        if not self._exists(path):
            raise SetupError(f"There is no scene file {path}.")
        self._size += path.stat().st_size
        if self._size > limits.SCENE_BYTES:
            raise size_limit_error(
                "With its meshes the scene is at least", self._size, limits.SCENE_BYTES
            )
        try:
            data = path.read_bytes()
        except OSError as error:
            raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
        if data.startswith(_LFS_POINTER):
            raise _UnusableFileError(
                self._shown(path), "is only a Git LFS pointer; run `git lfs pull`"
            )
        return data

    def _find_file(self, places: list[Path]) -> Path:
        """Returns the first of the places that has a file, or else the first."""
        # MuJoCo lets `..` cancel a folder that does not exist.
        shortened = [Path(os.path.normpath(place)) for place in places]
        return next(filter(self._exists, [*shortened, *places]), shortened[0])

    def _exists(self, path: Path) -> bool:
        """Whether a file exists where the packer may look."""
        try:
            return self._is_allowed(path) and path.is_file()
        except OSError:
            # Such as a path in the home folder of the file's author.
            return False

    def _is_allowed(self, path: Path) -> bool:
        """Whether the packer may look at a path."""
        return not self._only_in or path.resolve().is_relative_to(self._only_in.resolve())

    def _shown(self, path: Path) -> str:
        """Returns a path for a message, without the folders of a server."""
        return path.name if self._only_in else str(path)
