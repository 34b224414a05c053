"""What schedulers have in common: pinned fields, refusals and ranked candidates."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from fuser.ir.errors import ScheduleError

AUTO: Any = None
"""The default of every schedule field: the scheduler chooses it. A chosen schedule has no such field left."""


@dataclass(frozen=True)
class Schedule:
    """The base of each scheduler's schedule class. A field's metadata gives its length if it is a tuple."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, length = getattr(self, field.name), field.metadata.get("length")
            if value is AUTO:
                continue
            if length and isinstance(value, list):
                object.__setattr__(self, field.name, value := tuple(value))
            if length:
                valid = isinstance(value, tuple) and len(value) == length and all(map(_is_count, value))
            else:
                valid = isinstance(value, bool) if field.type is bool else _is_count(value)
            if not valid:
                kind = f"{length} positive ints" if length else "a bool" if field.type is bool else "a positive int"
                raise ScheduleError(f"{type(self).__name__}.{field.name} must be {kind}, not {value!r}")

    def pinned(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not AUTO}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in self.pinned().items())})"


def sizes(length: int) -> Any:
    """Declare a schedule field that holds `length` sizes."""
    return dataclasses.field(default=AUTO, metadata={"length": length})


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


@dataclass(frozen=True)
class Refusal:
    """A scheduler's answer when it cannot do something: the rule, with its numbers."""

    reason: str
    rules_passed: int = 0
    """Of several refusals, the one that got furthest explains the most."""
    fold: int | None = None
    """Which of the segment's reductions is at fault, if one is."""
    is_decoding: bool = False
    """Whether the fault is that a matmul cannot read a quantized operand's parts."""


S = TypeVar("S", bound=Schedule, covariant=True)
Pinned = TypeVar("Pinned", bound=Schedule)


def fill(pins: Pinned, **chosen: Any) -> Pinned:
    """A schedule with the pinned fields, and the scheduler's own choices for the rest."""
    return type(pins)(**(chosen | pins.pinned()))


@dataclass(frozen=True)
class Candidate(Generic[S]):
    """A legal schedule, the time that the cost model expects of it, and what bounds that time."""

    schedule: S
    microseconds: float
    bound: str


def overlap(costs: Sequence[Any], sharpness: float) -> Any:
    """The time of costs that overlap, for an array of schedules: their maximum, and more where two are close."""
    return sum(cost**sharpness for cost in costs) ** (1 / sharpness)


def ceil_div(a: Any, b: Any) -> Any:
    """Of ints, or of arrays of them."""
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def next_power_of_two(a: int) -> int:
    return 1 << (a - 1).bit_length()
