"""The checkpoint file, which holds checksums of itself and of the segments that it commits."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import xxhash
from safetensors import safe_open

from policyfuzz_services.domain.summary import Checkpoint, Summary
from policyfuzz_services.domain.text import escape_surrogates
from policyfuzz_services.runtime.files import write_atomically


class Segment(NamedTuple):
    first_id: int
    rows: int
    checksum: str


@dataclass(frozen=True)
class StoredCheckpoint:
    summary: Summary
    state: bytes
    segments: list[Segment] | None
    """None if the first release wrote it."""


def write_checkpoint(file: Path, checkpoint: Checkpoint, segments: list[Segment]) -> None:
    summary = checkpoint.summary.replace(id=escape_surrogates(checkpoint.summary.id))
    blobs = {
        "summary": summary.model_dump_json().encode(),
        "segments": json.dumps(segments).encode(),
        "state": checkpoint.state,
    }
    checksums = {name: xxhash.xxh3_64_hexdigest(blob) for name, blob in blobs.items()}
    blobs["checksums"] = json.dumps(checksums).encode()
    arrays = {name: np.frombuffer(blob, dtype=np.uint8) for name, blob in blobs.items()}
    write_atomically(file, safetensors.numpy.save(arrays))


def read_checkpoint(file: Path, with_state: bool) -> StoredCheckpoint:
    """Checks what it reads; the state can be large, so it is read only on request."""
    with safe_open(file, "numpy") as opened:
        names = set(opened.keys())
        wanted = names if with_state else names - {"state"}
        blobs = {name: opened.get_tensor(name).tobytes() for name in wanted}
    # Either of them, so that damage to one name does not pass for a file of the first release.
    if names & {"checksums", "segments"}:
        checksums = json.loads(blobs.pop("checksums"))
        if set(checksums) != names - {"checksums"} or any(
            xxhash.xxh3_64_hexdigest(blob) != checksums[name] for name, blob in blobs.items()
        ):
            raise ValueError("it does not match its checksums")
    summary = json.loads(blobs["summary"])
    # A release without notices kept its cautions in a tensor of their own.
    if "cautions" in names:
        summary["cautions"] = json.loads(blobs["cautions"])
    segments = None
    if "segments" in names:
        segments = [Segment(*entry) for entry in json.loads(blobs["segments"])]
    state = blobs["state"] if with_state else b""
    return StoredCheckpoint(Summary.model_validate(summary), state, segments)
