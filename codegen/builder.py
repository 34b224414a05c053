"""Builds a kernel's source one statement at a time. The text that it prints is the text that gets compiled.

Python's own `if` and `for` decide while building; `when` and `loop` decide on the GPU.
"""

from __future__ import annotations

import ast
import builtins
import dataclasses
import keyword
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from fuser.codegen.formats import Format
from fuser.schedulers.segment import unique_name

VOCABULARY = "fuser.codegen.vocabulary"
LINE_LENGTH = 120

current_builder: ContextVar[Builder] = ContextVar("current_builder")


def _binary(op: ast.operator, identity: int | None = None, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        if type(other) is int and other == identity:
            return self
        left, right = (other, self) if reflected else (self, other)
        return Value(ast.BinOp(expression(left), op, expression(right)))

    return method


def _comparison(op: ast.cmpop) -> Callable[[Value, Any], Any]:
    return lambda self, other: Value(ast.Compare(self.tree, [op], [expression(other)]))


class Value:
    """An expression that the kernel will evaluate."""

    def __init__(self, tree: ast.expr) -> None:
        self.tree = tree

    def __str__(self) -> str:
        return ast.unparse(self.tree)

    def __bool__(self) -> bool:
        raise TypeError(f"`{self}` is only known on the GPU; use Builder.when to branch on it")

    def __neg__(self) -> Value:
        return Value(ast.UnaryOp(ast.USub(), self.tree))

    def __invert__(self) -> Value:
        return Value(ast.UnaryOp(ast.Invert(), self.tree))

    __add__, __radd__ = _binary(ast.Add(), 0), _binary(ast.Add(), 0, reflected=True)
    __sub__, __rsub__ = _binary(ast.Sub(), 0), _binary(ast.Sub(), reflected=True)
    __mul__, __rmul__ = _binary(ast.Mult(), 1), _binary(ast.Mult(), 1, reflected=True)
    __truediv__, __floordiv__, __mod__ = _binary(ast.Div()), _binary(ast.FloorDiv(), 1), _binary(ast.Mod())
    __and__, __or__, __xor__ = _binary(ast.BitAnd()), _binary(ast.BitOr()), _binary(ast.BitXor())
    __lshift__, __rshift__ = _binary(ast.LShift(), 0), _binary(ast.RShift(), 0)
    __lt__, __le__, __eq__ = _comparison(ast.Lt()), _comparison(ast.LtE()), _comparison(ast.Eq())
    __gt__, __ge__, __ne__ = _comparison(ast.Gt()), _comparison(ast.GtE()), _comparison(ast.NotEq())


def expression(item: Any) -> ast.expr:
    """The source of a staged value, a literal, a format, or a record of those."""
    match item:
        case Value():
            return item.tree
        case tuple() | list():
            return ast.Tuple(list(map(expression, item)))
        case Format():
            return current_builder.get().imported(repr(item)).tree
        case _ if dataclasses.is_dataclass(item):
            fields = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
            return call(current_builder.get().imported(type(item).__name__), **fields).tree
    return ast.Constant(item)


def call(function: Value, *args: Any, **kwargs: Any) -> Value:
    keywords = [ast.keyword(name, expression(value)) for name, value in kwargs.items()]
    return Value(ast.Call(function.tree, list(map(expression, args)), keywords))


def _named(name: str) -> Value:
    return Value(ast.Name(name))


class Builder:
    """One generated module: imports, named constants, then functions."""

    def __init__(self, docstring: str, reserved: Iterable[str]) -> None:
        self._docstring = docstring
        self._globals = {*reserved, *keyword.kwlist, *dir(builtins)}
        self._taken = dict.fromkeys(self._globals)
        self._imports: set[str] = set()
        self._constants: dict[tuple[str, str], str] = {}
        self._functions: list[list[str]] = []
        self._lines: list[str] = []
        self._depth = 0

    def imported(self, name: str) -> Value:
        self._imports.add(name)
        return _named(name)

    def constant(self, name: str, value: Any) -> Value:
        """A module-level constant."""
        key = name, ast.unparse(expression(value))
        if key not in self._constants:
            self._constants[key] = self._declare(name)
            self._globals.add(self._constants[key])
        return _named(self._constants[key])

    @contextmanager
    def function(
        self, name: str, parameters: Sequence[str], decorator: str = ""
    ) -> Iterator[tuple[Value, list[Value]]]:
        """Define a module-level function, even from inside another. Yields the function and its parameters."""
        name = self._declare(name)
        self._globals.add(name)
        outer = self._lines, self._depth, self._taken
        self._lines, self._depth, self._taken = [], 0, dict.fromkeys(self._globals)
        token = current_builder.set(self)
        try:
            if decorator:
                self._line(f"@{self.imported(decorator)}")
            names = list(map(self._declare, parameters))
            with self._block(f"def {name}({_listed(names, len(name) + 7)})"):
                yield _named(name), list(map(_named, names))
            self._functions.append(self._lines)
        finally:
            current_builder.reset(token)
            self._lines, self._depth, self._taken = outer
            self._taken |= dict.fromkeys(self._globals)

    @contextmanager
    def piece(self, name: str, *parameters: str) -> Iterator[list[Value]]:
        """Define a device function for a hand-written kernel. It takes the present `variables` as one tuple."""
        self._lines, variables = [f"@{self.imported('device_function')}"], self.variables
        self._functions.append(self._lines)
        token = current_builder.set(self)
        try:
            self._line(f"def {name}({', '.join(['variables', *parameters])}):")
            self._depth = 1
            self.assign(variables, _named("variables"))
            yield list(map(_named, parameters))
        finally:
            current_builder.reset(token)
            self._depth = 0

    def declare(self, names: Iterable[str]) -> list[Value]:
        return [_named(self._declare(name)) for name in names]

    @property
    def variables(self) -> list[Value]:
        """Those in scope, in the order of their declaration."""
        return [_named(name) for name in self._taken if name not in self._globals]

    def let(self, name: str, value: Any) -> Value:
        """Evaluate `value` here, into a new variable."""
        return self.unpack([name], value, as_tuple=False)[0]

    def unpack(self, names: Sequence[str], value: Any, as_tuple: bool = True) -> list[Value]:
        variables = self.declare(names)
        self.assign(variables if as_tuple else variables[0], value)
        return variables

    def assign(self, target: Value | Sequence[Value], value: Any) -> None:
        if isinstance(target, Value):
            self._line(f"{target} = {ast.unparse(expression(value))}")
        else:
            self._line(f"{_bare(target)} = {_bare(value)}")

    def do(self, action: Value) -> None:
        self._line(str(action))

    def give(self, value: Any) -> None:
        self._line(f"return {_bare(value)}")

    def comment(self, text: str) -> None:
        self._line(f"# {text}")

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return self._block(f"if {condition}")

    def otherwise(self) -> AbstractContextManager[None]:
        return self._block("else")

    @contextmanager
    def loop(self, name: str, start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
        """Count from `start` up to `stop`. This is a `while`, because numba's `range` counts in 64 bits."""
        with self.scope():
            index = self.let(name, start)
            with self._block(f"while {index < stop}"):
                yield index
                self._line(f"{index} += {step}")

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Variables declared inside give their names back at the end."""
        before = dict(self._taken)
        yield
        self._taken = before | dict.fromkeys(self._globals)

    def source(self) -> str:
        imports = f"from {VOCABULARY} import ({_listed(sorted(self._imports), LINE_LENGTH)})"
        constants = "\n".join(f"{name} = {text}" for (_, text), name in self._constants.items())
        header = "\n\n".join(filter(None, [f'"""{self._docstring}"""', imports, constants]))
        return "\n\n\n".join([header, *("\n".join(lines) for lines in self._functions)]) + "\n"

    @contextmanager
    def _block(self, header: str) -> Iterator[None]:
        self._line(f"{header}:")
        self._depth += 1
        with self.scope():
            yield
        self._depth -= 1

    def _declare(self, name: str) -> str:
        name = unique_name(name, self._taken)
        self._taken[name] = None
        return name

    def _line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)


def _bare(value: Any) -> str:
    """An expression, without the brackets that a tuple does not need in a statement."""
    items = value if isinstance(value, tuple | list) else [value]
    return ", ".join(ast.unparse(expression(item)) for item in items)


def _listed(names: Sequence[str], used: int) -> str:
    """Names for between brackets, on lines of their own if they do not fit beside `used` characters."""
    text = ", ".join(names)
    if used + len(text) <= LINE_LENGTH:
        return text
    return "\n" + textwrap.fill(f"{text},", LINE_LENGTH, initial_indent="    ", subsequent_indent="    ") + "\n"
