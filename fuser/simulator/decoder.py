"""What an instruction's definition works with: its modifiers, and closures that read and write its operands."""

from __future__ import annotations

import re
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from fuser.simulator.errors import Unsupported
from fuser.simulator.formats import DTYPES, Array
from fuser.simulator.lanes import SPECIAL_REGISTERS, Lanes
from fuser.simulator.registers import RegisterLayout, bank_of
from fuser.simulator.syntax import Statement, literal

if TYPE_CHECKING:
    from fuser.simulator.wave import Wave

Step: TypeAlias = Callable[["Wave", Lanes], None]
Reader: TypeAlias = Callable[["Wave", Lanes], Array]
Writer: TypeAlias = Callable[["Wave", Lanes, Array], None]
Quorum: TypeAlias = Callable[["Wave", Lanes], Array | None]
"""Which of the lanes at a collective instruction have all their partners with them. None means all of them."""

ADDRESS = re.compile(r"\[([^+\-,\]]+)(?:\+?(-?\w+))?\]")
SPACES = ("global", "const", "local", "param", "shared", "shared::cta", "shared::cluster")
ORDERINGS = ("weak", "relaxed", "acquire", "release", "acq_rel", "cta", "cluster", "gpu", "sys")


@dataclass(slots=True)
class Operation:
    """A decoded instruction."""

    step: Step
    quorum: Quorum | None = None
    reschedules: bool = False
    """Whether the step itself tells the scheduler where its lanes go next."""
    jumps: tuple[int, ...] | None = None
    """Where they can go, if not to the next instruction."""
    guard: Reader | None = None


Definition: TypeAlias = Callable[["Decoder"], Operation]
DEFINITIONS: dict[str, Definition] = {}


def instruction(*names: str) -> Callable[[Definition], Definition]:
    """Define the instructions whose opcodes start with these names. The longest matching name wins."""

    def register(definition: Definition) -> Definition:
        DEFINITIONS.update(dict.fromkeys(names, definition))
        return definition

    return register


def elements(operand: str) -> list[str]:
    """The registers of `{a, b}`. Any other operand is a vector of one."""
    return operand.strip("{}").split(",")


def do_nothing(wave: Wave, lanes: Lanes) -> None:
    """The step of a hint, or of an ordering that an interpreter gives anyway."""


class Decoder:
    """One statement being decoded. Its definition must consume every modifier, or the statement is unsupported."""

    def __init__(self, statement: Statement, layout: RegisterLayout, symbols: Container[str]) -> None:
        self._statement, self._layout, self._symbols = statement, layout, symbols
        self.operands = statement.operands
        self.name, self.modifiers = statement.opcode, list[str]()
        while self.name not in DEFINITIONS and "." in self.name:
            self.name, _, modifier = self.name.rpartition(".")
            self.modifiers.insert(0, modifier)

    def decode(self) -> Operation:
        if self.name not in DEFINITIONS:
            raise Unsupported("no such opcode is known")
        operation = DEFINITIONS[self.name](self)
        if self.modifiers:
            raise Unsupported(f"the modifier .{self.modifiers[0]} is not known here")
        if self._statement.guard:
            operation.guard = self.reader(self._statement.guard, "pred")
        return operation

    def option(self, *choices: str) -> str | None:
        """Consume the first modifier that is among the choices, if there is one."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def choice(self, *choices: str) -> str:
        if chosen := self.option(*choices):
            return chosen
        raise Unsupported("it needs one of ." + ", .".join(choices))

    def flag(self, name: str) -> bool:
        return self.option(name) is not None

    def ignore(self, *names: str) -> None:
        self.modifiers = [modifier for modifier in self.modifiers if modifier not in names]

    def space(self) -> str:
        """Consume the state space, and return its name in `Wave.spaces`."""
        name = self.option(*SPACES) or "generic"
        return {"shared::cta": "shared", "const": "global"}.get(name, name)

    def expect(self, *counts: int) -> list[str]:
        """The operands, of which there must be one of these numbers."""
        if len(self.operands) not in counts:
            raise Unsupported(f"it has {len(self.operands)} operands")
        return self.operands

    @staticmethod
    def immediate(operand: str) -> int:
        """An operand that must be known when decoding."""
        try:
            return int(operand.rstrip("U"), 0)
        except ValueError:
            raise Unsupported(f"{operand} is not an integer") from None

    def label(self, name: str) -> int:
        target = self._statement.scope.label(name)
        if target is None:
            raise Unsupported(f"the label {name} is not defined")
        return target

    def register(self, name: str) -> tuple[np.dtype, int] | None:
        """The bank and row of a declared register."""
        found = self._statement.scope.register(name)
        if not found:
            return None
        if found[1] not in DTYPES:
            raise Unsupported(f"{name} has the type .{found[1]}")
        bank = bank_of(DTYPES[found[1]])
        return bank, self._layout.row(bank, (found[0], name))

    def rows(self, operand: str) -> Array:
        """The rows of a vector of 32-bit operands."""
        places = [self._place(name, DTYPES["b32"]) for name in elements(operand)]
        if any(bank != np.uint32 for bank, _ in places):
            raise Unsupported("it needs 32-bit registers")
        return np.array([row for _, row in places])

    def reader(self, operand: str, type_name: str) -> Reader:
        """Reads an operand. The result may be a view of the register, so copy what must outlast the instruction."""
        if operand[0] == "!":
            positive = self.reader(operand[1:], type_name)
            return lambda wave, lanes: ~positive(wave, lanes)
        dtype = DTYPES[type_name]
        bank, row = self._place(operand, dtype)
        if bank.itemsize == dtype.itemsize:
            view = dtype.char
            return lambda wave, lanes: wave.registers[view][row][lanes.index]
        narrow = bank_of(dtype)
        return lambda wave, lanes: wave.registers[bank.char][row][lanes.index].astype(narrow).view(dtype)

    def writer(self, operand: str, type_name: str) -> Writer:
        """Writes an operand, converting to the type and then extending to the register's width."""
        if operand == "_":
            return lambda wave, lanes, values: None
        dtype, place = DTYPES[type_name], self.register(operand)
        if not place or place[0].itemsize < dtype.itemsize:
            raise Unsupported(f"{operand} is not a register that can hold a .{type_name}")
        (bank, row), view = place, dtype.char

        def write(wave: Wave, lanes: Lanes, values: Array) -> None:
            wave.registers[view][row][lanes.index] = values

        def extend(wave: Wave, lanes: Lanes, values: Array) -> None:
            wave.registers[bank.char][row][lanes.index] = values.astype(dtype)

        return write if bank.itemsize == dtype.itemsize else extend

    def address(self, operand: str, space: str) -> Reader:
        """Reads `[base+offset]` as int64. Shared addresses have 32 bits, and wrap."""
        match = ADDRESS.fullmatch(operand)
        if not match:
            raise Unsupported(f"{operand} is not an address")
        offset = self.immediate(match[2] or "0")
        place = self.register(match[1])
        if space.startswith("shared") or (place and place[0].itemsize == 4):
            short, wrapped = self.reader(match[1], "u32"), np.uint32(offset % 2**32)
            return lambda wave, lanes: (short(wave, lanes) + wrapped).astype(np.int64)
        base = self.reader(match[1], "s64")
        return lambda wave, lanes: base(wave, lanes) + offset

    def compute(self, function: Callable[..., Array], result_type: str, *source_types: str) -> Operation:
        """The instruction `d, a, b, ...` that sets d to function(a, b, ...)."""
        destination, *sources = self.expect(1 + len(source_types))
        write = self.writer(destination, result_type)
        readers = [self.reader(*source) for source in zip(sources, source_types, strict=True)]
        if len(readers) == 2:  # Most instructions, and worth sparing the list.
            a, b = readers
            return Operation(lambda wave, lanes: write(wave, lanes, function(a(wave, lanes), b(wave, lanes))))
        return Operation(lambda wave, lanes: write(wave, lanes, function(*[read(wave, lanes) for read in readers])))

    def _place(self, operand: str, dtype: np.dtype) -> tuple[np.dtype, int]:
        if place := self.register(operand):
            if place[0].itemsize < dtype.itemsize:
                raise Unsupported(f"{operand} is too narrow")
            return place
        bank = bank_of(dtype)
        if operand in SPECIAL_REGISTERS or operand.partition("+")[0] in self._symbols:
            return bank, self._layout.preset(bank, operand)
        try:
            return bank, self._layout.preset(bank, literal(operand, dtype))
        except ValueError:
            raise Unsupported(f"the operand {operand} is not known") from None
