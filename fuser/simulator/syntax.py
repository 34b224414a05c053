"""Splits PTX text into declarations and statements. Operands stay text until an instruction decodes them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fuser.simulator.calls import inline_calls
from fuser.simulator.errors import SimulationError
from fuser.simulator.formats import DTYPES

COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
ENTRY = re.compile(r"\.entry\s+[\w$]+\s*(?:\(([^)]*)\))?([^{]*)\{")
VARIABLE = re.compile(
    r"\.(?P<space>global|const|shared|local|param)\s+(?:\.align\s+(?P<alignment>\d+)\s+)?\.(?P<type>[bsuf]\d+)\s+"
    r"(?:\.ptr\s*(?:\.\w+\s+)?\.align\s+\d+\s+)?(?P<name>[\w$%]+)\s*(?:\[(?P<count>\d*)\])?\s*(?:=(?P<values>[^;]*))?"
)
BODY_ITEM = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$]+)\s*:(?!:)|\.loc\s[^\n]*|(?P<statement>[^;]*);)")
STATEMENT = re.compile(r"(?:@(!?[\w$%]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,]+")
REGISTERS = re.compile(r"\.reg\s*\.(\w+)\s+(.*)", re.DOTALL)

CARRY = "CC.CF"
"""The carry flag, which every kernel has without declaring it."""


class Variable(NamedTuple):
    """A parameter, or a variable in memory. Dynamic shared memory has size 0."""

    name: str
    space: str
    size: int
    alignment: int
    initial: bytes


@dataclass(eq=False)
class Scope:
    """The registers and labels of one pair of braces."""

    parent: Scope | None
    registers: dict[str, str] = field(default_factory=dict)
    """Types by name. The family `%r<9>` is listed as `%r<`."""
    labels: dict[str, int] = field(default_factory=dict)

    def register(self, name: str) -> tuple[Scope, str] | None:
        """The scope that declares a register, and its type."""
        declared = self.registers.get(name) or self.registers.get(name.rstrip("0123456789") + "<")
        if declared:
            return self, declared
        return self.parent.register(name) if self.parent else None

    def label(self, name: str) -> int | None:
        if name in self.labels:
            return self.labels[name]
        return self.parent.label(name) if self.parent else None


class Statement(NamedTuple):
    text: str
    guard: str | None
    opcode: str
    operands: list[str]
    scope: Scope


@dataclass
class Kernel:
    parameters: list[Variable]
    variables: list[Variable]
    directives: dict[str, tuple[int, ...]]
    """Those between the parameters and the body, such as `reqnctapercluster`."""
    statements: list[Statement] = field(default_factory=list)


def parse(ptx: str) -> Kernel:
    text = inline_calls(COMMENT.sub("", ptx))
    entries = list(ENTRY.finditer(text))
    if len(entries) != 1:
        raise SimulationError(f"the PTX must have one .entry, but has {len(entries)}")
    entry = entries[0]
    directives = {
        name: tuple(map(int, re.findall(r"\d+", values))) for name, values in re.findall(r"\.(\w+)([^.]*)", entry[2])
    }
    module_variables = [v for v in _variables(text[: entry.start()]) if v.space in ("global", "const", "shared")]
    kernel = Kernel(_variables(entry[1] or ""), module_variables, directives)
    _parse_body(text, entry.end(), kernel)
    return kernel


def literal(text: str, dtype: np.dtype) -> int:
    """The bits of an immediate in an operand of this type."""
    value: float
    if text[:2].lower() in ("0f", "0d"):
        bits, width = int(text[2:], 16), 4 if text[1] in "fF" else 8
        if dtype.kind != "f" or dtype.itemsize == width:
            return bits
        value = np.array(bits, f"u{width}").view(f"f{width}").item()
    elif dtype.kind == "f":
        value = float(text)
    else:
        integer = int(text.rstrip("U"), 0)
        return int(integer != 0) if dtype.kind == "b" else integer % (1 << 8 * dtype.itemsize)
    return np.array(value, dtype).view(f"u{dtype.itemsize}").item()


def _variables(text: str) -> list[Variable]:
    variables = []
    for match in VARIABLE.finditer(text):
        dtype = DTYPES[match["type"]]
        values = re.findall(r"[^\s,{}]+", match["values"] or "")
        initial = b"".join(literal(value, dtype).to_bytes(dtype.itemsize, "little") for value in values)
        count = 1 if match["count"] is None else int(match["count"] or len(values))
        alignment = int(match["alignment"] or dtype.itemsize)
        variables.append(Variable(match["name"], match["space"], count * dtype.itemsize, alignment, initial))
    return variables


def _parse_body(text: str, position: int, kernel: Kernel) -> None:
    outermost = Scope(None, {CARRY: "pred"})
    scope: Scope | None = outermost
    while scope:
        item = BODY_ITEM.match(text, position)
        if not item:
            raise SimulationError(f"cannot parse the PTX at {text[position : position + 80].strip()!r}")
        position = item.end()
        if item["brace"]:
            scope = Scope(scope) if item["brace"] == "{" else scope.parent
        elif item["label"]:
            scope.labels[item["label"]] = len(kernel.statements)
        elif item["statement"]:
            _parse_statement(" ".join(item["statement"].split()), scope, kernel)
    kernel.statements.append(Statement("ret", None, "ret", [], outermost))


def _parse_statement(text: str, scope: Scope, kernel: Kernel) -> None:
    if text.startswith("."):
        if declaration := REGISTERS.match(text):
            for name in declaration[2].split(","):
                scope.registers[re.sub(r"<.*", "<", name.strip())] = declaration[1]
        else:
            kernel.variables += [v for v in _variables(text) if v.space != "param"]
    elif match := STATEMENT.fullmatch(text):
        operands = OPERAND.findall(match[3].replace(" ", ""))
        kernel.statements.append(Statement(text, match[1], match[2], operands, scope))
    else:
        raise SimulationError(f"cannot parse the PTX at {text!r}")
