"""Finds the elements that a user picks by index or by name."""

import re
from collections.abc import Mapping, Sequence

from policyfuzz_services.domain.errors import SetupError, suggest


def as_identifier(name: str) -> str:
    """Gives "torso pitch" as a formula writes it."""
    return re.sub(r"\W+", "_", name).strip("_")


def selected(
    only: Sequence[int | str], count: int, names: Mapping[str, Sequence[int]], noun: str
) -> list[int]:
    """Returns increasing indices; all `count` of them if nothing is picked."""
    by_identifier = {as_identifier(name): indices for name, indices in names.items()}
    indices: set[int] = set()
    for each in only:
        if isinstance(each, str):
            found = names.get(each, by_identifier.get(as_identifier(each)))
            if found is None:
                advice = suggest(each, names) if names else f"give an index below {count}."
                raise SetupError(f"There is no {noun} {each!r:.60}; {advice}")
            indices.update(found)
        elif -count <= each < count:
            indices.add(each % count)
        else:
            raise SetupError(f"There is no {noun} {each}; give an index below {count}.")
    return sorted(indices) if only else list(range(count))
