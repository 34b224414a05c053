"""All of fuser's contact with numba's internals: it teaches numba about tiles and primitives, and compiles kernels."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy
from llvmlite import ir
from numba import cuda
from numba.cuda import types
from numba.cuda.core.compiler_lock import global_compiler_lock as global_compiler_lock
from numba.cuda.core.imputils import lower_builtin, lower_constant
from numba.cuda.datamodel import models
from numba.cuda.extending import register_model, typeof_impl
from numba.cuda.typing.templates import AbstractTemplate, infer_global, signature

from fuser.codegen.formats import PRED, Format
from fuser.codegen.vocabulary.decoding import Decoder
from fuser.codegen.vocabulary.layout import SCALAR, Layout
from fuser.codegen.vocabulary.staging import Primitive
from fuser.codegen.vocabulary.tile import WORD, Registers, Tile, compiling_for, element_type, is_packed, lowering
from fuser.codegen.vocabulary.warp_mma import Mma
from fuser.codegen.vocabulary.warpgroup_mma import Decoding, Wgmma
from fuser.ir.assembly import Tiling
from fuser.schedulers.matmul.footprint import Part
from fuser.schedulers.target import Target
from fuser.schedulers.teams import Team

vars(numpy).setdefault("row_stack", numpy.vstack)  # numba-cuda 0.30 needs this name, which NumPy 2.5 removed.

_BINARY = "add sub mul truediv floordiv mod and_ or_ xor lshift rshift lt le eq ne gt ge iadd isub imul"
_OPERATORS = [getattr(operator, name) for name in (*_BINARY.split(), "neg", "invert")]


class RegistersType(types.Type):
    def __init__(self, kind: type[Registers], format: Format, layout: Layout) -> None:
        self.kind, self.format, self.layout = kind, format, layout
        packed = is_packed(format, layout)
        self.count = len(layout.positions) // (1 + packed)
        register = WORD if packed else element_type(format)
        self.llvm_type = register if self.count == 1 else ir.ArrayType(register, self.count)
        super().__init__(f"{kind.__name__}({format}, {len(layout.rows or '1')} x {len(layout.columns or '1')})")

    @property
    def key(self) -> object:
        return self.kind, self.format, self.layout


class StaticType(types.Callable, types.Dummy):
    """A constant that exists only while compiling: a format, a layout, an instruction or a primitive."""

    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(repr(value))

    @property
    def key(self) -> object:
        return self.value

    def get_call_type(self, context: Any, args: Sequence[types.Type], kws: Any) -> Any:
        return None if kws else signature(_result_type(self.value, tuple(args)), *args, recvr=self)

    def get_call_signatures(self) -> tuple[tuple[()], bool]:
        return (), True

    def get_impl_key(self, sig: Any) -> object:
        return StaticType


@register_model(RegistersType)
class _RegistersModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: RegistersType) -> None:
        super().__init__(manager, numba_type, numba_type.llvm_type)


register_model(StaticType)(models.OpaqueModel)
lower_constant(StaticType)(lambda context, *_: context.get_dummy_value())
for _kind in (Decoder, Decoding, Format, Layout, Mma, Part, Team, Tiling, Wgmma, Primitive):
    typeof_impl.register(_kind)(lambda value, _: StaticType(value))


def _from_numba(builder: ir.IRBuilder, numba_type: types.Type, value: ir.Value | None) -> Any:
    """The object that a primitive sees for one argument. While typing there is no value, so it gets placeholders."""
    match numba_type:
        case RegistersType():
            value = numba_type.llvm_type(ir.Undefined) if value is None else value
            count = numba_type.count
            registers = [value] if count == 1 else [builder.extract_value(value, i) for i in range(count)]
            return numba_type.kind(numba_type.format, numba_type.layout, registers)
        case types.BaseTuple():
            return tuple(
                _from_numba(builder, item, None if value is None else builder.extract_value(value, i))
                for i, item in enumerate(numba_type)
            )
        case StaticType():
            return numba_type.value
        case types.NoneType():
            return None
        case types.Literal():
            return numba_type.literal_value
    raise TypeError(f"a primitive takes tiles, constants and tuples of them, not {numba_type}")


def _type_of(result: Any) -> types.Type:
    if isinstance(result, tuple):
        return types.Tuple(list(map(_type_of, result)))
    return types.none if result is None else RegistersType(type(result), result.format, result.layout)


def _to_numba(context: Any, builder: ir.IRBuilder, result: Any) -> ir.Value:
    if result is None:
        return context.get_dummy_value()
    if isinstance(result, tuple):
        return context.make_tuple(builder, _type_of(result), [_to_numba(context, builder, item) for item in result])
    if len(result.registers) == 1:
        return result.registers[0]
    value = _type_of(result).llvm_type(ir.Undefined)
    for i, register in enumerate(result.registers):
        value = builder.insert_value(value, register, i)
    return value


def _run(function: Callable[..., Any], builder: ir.IRBuilder, arg_types: Sequence[Any], values: Sequence[Any]) -> Any:
    token = lowering.set(builder)
    try:
        return function(*map(functools.partial(_from_numba, builder), arg_types, values))
    finally:
        lowering.reset(token)


@functools.lru_cache(maxsize=1024)
def _result_type(function: Callable[..., Any], arg_types: tuple[types.Type, ...]) -> types.Type:
    scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "scratch")
    return _type_of(_run(function, ir.IRBuilder(scratch.append_basic_block()), arg_types, [None] * len(arg_types)))


@lower_builtin(StaticType, StaticType, types.VarArg(types.Any))
def _lower_primitive(context: Any, builder: ir.IRBuilder, sig: Any, values: Sequence[ir.Value]) -> ir.Value:
    return _to_numba(context, builder, _run(sig.args[0].value, builder, sig.args[1:], values[1:]))


def _teach_operator(op: Callable[..., Any]) -> None:
    @infer_global(op)
    class Template(AbstractTemplate):
        prefer_literal = True

        def generic(self, args: tuple[types.Type, ...], kws: Any) -> Any:
            return signature(_result_type(op, args), *args) if any(isinstance(a, RegistersType) for a in args) else None

    def lower(context: Any, builder: ir.IRBuilder, sig: Any, values: Sequence[ir.Value]) -> ir.Value:
        return _to_numba(context, builder, _run(op, builder, sig.args, values))

    literal = types.IntegerLiteral
    for operands in ([RegistersType], [RegistersType] * 2, [RegistersType, literal], [literal, RegistersType]):
        lower_builtin(op, *operands)(lower)


for _op in _OPERATORS:
    _teach_operator(_op)


@infer_global(bool)
class _Truth(AbstractTemplate):
    def generic(self, args: tuple[types.Type, ...], kws: Any) -> Any:
        return signature(types.boolean, *args) if args == (RegistersType(Tile, PRED, SCALAR),) else None


lower_builtin(bool, RegistersType)(lambda context, builder, sig, values: values[0])


device_function = cuda.jit(device=True, inline="always")
"""numba-cuda only compiles a device function without a GPU if it is inlined."""


def compile_to_ptx(
    kernel: Callable[..., None], parameters: Sequence[Format], target: Target, bounds: tuple[int, ...]
) -> str:
    """Compile a kernel whose parameters are scalar tiles, or one tuple of them. This needs no GPU."""
    arg_types: Any = tuple(RegistersType(Tile, format, SCALAR) for format in parameters)
    if kernel.__code__.co_argcount < len(parameters):
        arg_types = (types.Tuple(arg_types),)
    capability = (*target.capability, "a") if target.is_hopper else target.capability
    compiling_for.set(target)
    text, _ = cuda.compile_ptx(kernel, arg_types, cc=capability, launch_bounds=bounds, debug=False, opt=True)
    return text
