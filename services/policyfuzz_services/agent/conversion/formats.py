"""Tells what a model file is from its content, without loading it.

Lets a trusted checkpoint find its classes in the user's folders, as a script there would.
"""

import importlib
import json
import re
import sys
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.errors import SetupError, size_limit_error

OTHER_WAYS = (
    "load it in a Python function from an observation to an action and name that as module:name, "
    "or export it to ONNX"
)
TORCHSCRIPT, RSL_RL = "a TorchScript module", "an rsl_rl checkpoint"
_START_BYTES = 1 << 16
# Patterns for the name of a member of a zip archive; the first that matches decides.
_ARCHIVES = {
    r"[^/]+/(constants\.pkl|code/.*)": TORCHSCRIPT,
    r"([^/]+/)?(archive_format|serialized_exported_program\.json)": "a torch.export program",
    r"[^/]+/data\.pkl": "a file of torch.save",
    r"model\.weights\.h5": "a Keras model",
    r"parameter_list": "a model of Stable Baselines 2, for TensorFlow",
    r".*\.npy": "an archive of NumPy arrays",
}
# Patterns for the first bytes.
_STARTS = {
    rb"\x89HDF": "an HDF5 file, such as Keras writes",
    rb"\x93NUMPY": "a NumPy array",
    rb"....TFL3": "a TensorFlow Lite model",
    rb"....ORTM": "a model in ONNX Runtime's own format",
    rb"\x80\x02\x8a\x0al\xfc\x9cF": "a file of torch.save",
    rb"\x80[\x02-\x05]": "a Python pickle",
    rb"\x1f\x8b\x08": "a gzip archive",
    rb"[\x81-\x8f\x91-\x9f].{0,20}params": "a file of Flax parameters",
}
_SUFFIXES = {
    ".pb": "a TensorFlow graph",
    ".msgpack": "a MessagePack file",
    ".json": "a JSON file",
    ".joblib": "a file of joblib",
}


def checked(path: Path) -> Path:
    if not path.is_file():
        raise SetupError(f"There is no file {path}.")
    refuse_large(path, path.stat().st_size)
    return path


def refuse_large(path: Path, size: int) -> None:
    if size > limits.MODEL_BYTES:
        raise size_limit_error(f"{path} is", size, limits.MODEL_BYTES)


def detect_format(path: Path) -> str:
    """Returns ".zip", ".onnx", ".safetensors", `TORCHSCRIPT` or `RSL_RL`.

    It refuses any other file as what it is.
    """
    try:
        with checked(path).open("rb") as file:
            start = file.read(_START_BYTES)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
    suffix = path.suffix.lower()
    if start.startswith(b"version https://git-lfs"):
        raise SetupError(
            f"{path} is damaged: only its Git LFS pointer is here; run `git lfs pull`."
        )
    if start[8:9] == b"{" and (names := _tensor_names(path)) is not None:
        if "description" in names:
            return ".safetensors"
        raise _foreign(path, "a safetensors file of another library's weights")
    if start.startswith(b"PK"):
        return _archive_kind(path) or (suffix if suffix in (".onnx", ".safetensors") else ".zip")
    if start.startswith(b"\x80") and b"VecNormalize" in start[:512]:
        raise SetupError(
            f"{path} holds VecNormalize's statistics; name it with --statistics, and the "
            "checkpoint with --agent."
        )
    for pattern, kind in _STARTS.items():
        if re.match(pattern, start, re.DOTALL):
            raise _foreign(path, kind)
    if suffix in (".zip", ".onnx", ".safetensors"):
        return suffix
    if suffix == ".py":
        raise SetupError(f"{path} is Python code; name the function in it, as {path.name}:NAME.")
    # An ONNX model begins with its version.
    if start.startswith(b"\x08") and suffix not in _SUFFIXES:
        return ".onnx"
    raise _foreign(path, _SUFFIXES.get(suffix, "a file of an unknown kind"))


def holds_code(path: Path) -> bool:
    with suppress(SetupError):
        return detect_format(path) == TORCHSCRIPT
    return False


def _archive_kind(path: Path) -> str | None:
    """Returns None for a Stable-Baselines3 checkpoint, and for a damaged archive."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            if "data" in names and "parameter_list" not in names:
                return None
            refuse_large(path, sum(member.file_size for member in archive.infolist()))
            matches = (
                (name, kind)
                for pattern, kind in _ARCHIVES.items()
                for name in names
                if re.fullmatch(pattern, name)
            )
            name, kind = next(matches, ("", ""))
            if name.endswith("data.pkl"):
                with archive.open(name) as pickled:
                    kind = _torch_content(pickled.read(_START_BYTES))
    except zipfile.BadZipFile:
        return None
    if kind in (TORCHSCRIPT, RSL_RL):
        return kind
    if not kind:
        raise SetupError(
            f"{path} is a zip archive, but no Stable-Baselines3 checkpoint; if it holds one, "
            f"unpack it. For a model of another library, {OTHER_WAYS}."
        )
    raise _foreign(path, kind)


def _torch_content(pickled: bytes) -> str:
    if re.search(b"(model|actor|student)_state_dict", pickled):
        return RSL_RL
    content = "a whole module" if b"_forward_hooks" in pickled else "weights, or a state_dict"
    return f"a file of torch.save ({content})"


def _tensor_names(path: Path) -> list[str] | None:
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        try:
            return list(json.loads(file.read(min(size, limits.MODEL_BYTES))))
        except (ValueError, RecursionError):
            return None


def _foreign(path: Path, kind: str) -> SetupError:
    return SetupError(f"{path} is {kind}, which policyfuzz does not load; {OTHER_WAYS}.")


@contextmanager
def temporary_import_path(folders: Iterable[Path]) -> Iterator[None]:
    wanted = dict.fromkeys(str(folder.resolve()) for folder in folders if folder.is_dir())
    added = [folder for folder in wanted if folder not in sys.path]
    known = set(sys.modules)
    sys.path[:0] = added
    importlib.invalidate_caches()
    try:
        yield
    finally:
        # The next checkpoint may have another module of the same name beside it.
        new = sys.modules.keys() - known
        local = {name for name in new if "." not in name and _lies_in(name, added)}
        for name in new:
            if name.partition(".")[0] in local:
                del sys.modules[name]
        sys.path[:] = [folder for folder in sys.path if folder not in added]


def _lies_in(name: str, folders: list[str]) -> bool:
    spec = getattr(sys.modules[name], "__spec__", None)
    places = spec and (spec.submodule_search_locations or [spec.origin or ""])
    return any(str(Path(place).parent) in folders for place in places or ())
