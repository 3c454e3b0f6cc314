"""Addresses as users write them."""

import re

from policyfuzz_services.domain.errors import SetupError


def split_address(address: str, example: str = "127.0.0.1:50051") -> tuple[str, int]:
    found = re.fullmatch(r"(\[[\da-fA-F:.]+\]|[\w.-]+):(\d{1,5})", address.strip(), re.ASCII)
    if not found or int(found[2]) >= 2**16:
        raise SetupError(f"{address!r} should be HOST:PORT, such as {example}.")
    return found[1], int(found[2])
