"""Columns of a script's observation that no term explains, as results name them."""

from itertools import groupby

from policyfuzz_services.domain.model import Model


class Unexplained(Model):
    """Some columns of one of a policy's inputs, and why no term gives them."""

    input: str
    columns: list[int]
    """Counted from 0, in the flattened input."""
    reason: str

    @property
    def text(self) -> str:
        """A sentence that names the columns and the reason."""
        stretches = []
        for _, members in groupby(enumerate(self.columns), lambda pair: pair[1] - pair[0]):
            first, *rest = (column for _, column in members)
            stretches.append(f"{first} to {rest[-1]}" if rest else str(first))
        noun = "Columns" if self.columns[1:] else "Column"
        return f"{noun} {', '.join(stretches):.200} of `{self.input}`: {self.reason}."
