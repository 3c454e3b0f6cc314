"""A folder of policy bundles, each named by its hash."""

import hashlib
import re
from pathlib import Path

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.errors import LimitError, NotFoundError, SetupError
from policyfuzz_services.runtime.files import write_atomically


class PolicyFolder:
    """Implements `PolicyStore` on a folder, with one file for each bundle."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def put_policy(self, bundle: bytes) -> str:
        """Writes a bundle under its SHA-256 hash, unless it is there, and returns the hash."""
        if len(bundle) > limits.BUNDLE_BYTES:
            raise LimitError(f"A policy bundle is at most {limits.BUNDLE_BYTES // limits.MIB} MiB.")
        policy = hashlib.sha256(bundle).hexdigest()
        if not self.path(policy).exists():
            write_atomically(self.path(policy), bundle)
        return policy

    def get_policy(self, policy: str) -> bytes:
        """Reads the bundle with this hash, and raises if it is missing or damaged."""
        try:
            bundle = self.path(policy).read_bytes()
        except FileNotFoundError as error:
            raise NotFoundError(f"The policy {policy} is not stored; upload it first.") from error
        if hashlib.sha256(bundle).hexdigest() != policy:
            raise SetupError(f"{self.path(policy)} is damaged: it no longer has that hash.")
        return bundle

    def path(self, policy: str) -> Path:
        """Returns the file for a bundle's SHA-256, and refuses any other kind of name."""
        if not re.fullmatch("[0-9a-f]{64}", policy):
            raise NotFoundError(f"There is no policy {policy!r:.80}; name one by its SHA-256.")
        return self._folder / f"{policy}.safetensors"
