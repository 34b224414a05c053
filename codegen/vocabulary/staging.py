"""Primitives: straight-line functions of tiles, callable from kernels, from each other and from emitters."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from fuser.codegen.builder import call, current_builder
from fuser.codegen.vocabulary.tile import lowering


class Primitive:
    """A Python function that is run while numba lowers a call to it, so its loops unroll over registers.

    The same run, on placeholders, is its typing rule. Called from an emitter instead, it becomes a call in the source.
    """

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        functools.update_wrapper(self, function)
        self.function, self.name = function, name or function.__name__
        self._is_statement = inspect.signature(function).return_annotation is None

    def __call__(self, *args: Any) -> Any:
        if lowering.get(None):
            return self.function(*args)
        builder = current_builder.get()
        staged = call(builder.imported(self.name), *args)
        return builder.do(staged) if self._is_statement else staged

    def __repr__(self) -> str:
        return self.name


primitive = Primitive


@primitive
def carry(variables: tuple[Any, ...]) -> tuple[Any, ...]:
    """Variables on their way to another device function. Unpacking a plain tuple would make its literals int64."""
    return variables
