"""Where in its file a value was written."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Place:
    line: int
    column: int
    inner: dict[str | int, "Place"] = field(default_factory=dict)

    def find(self, path: Iterable[str | int]) -> "Place":
        """A field that is absent is placed at the nearest one around it."""
        place = self
        for step in path:
            if step not in place.inner:
                break
            place = place.inner[step]
        return place

    def __str__(self) -> str:
        return f"{self.line}:{self.column}"


START = Place(1, 1)


class ManifestError(Exception):
    def __init__(self, place: Place, message: str) -> None:
        super().__init__(message)
        self.place = place
