"""From a recipe to numba source, and from that source to a cubin. Importing this module imports numba."""

import importlib
import inspect
import linecache
import re
from collections.abc import Callable
from hashlib import sha256
from types import ModuleType

from fuser.codegen import vocabulary
from fuser.codegen.builder import Builder
from fuser.codegen.emitters.ampere import emit_ampere, emit_ampere_pieces
from fuser.codegen.emitters.gemv import emit_gemv
from fuser.codegen.emitters.hopper import emit_hopper, emit_hopper_pieces
from fuser.codegen.emitters.tiled import emit_tiled
from fuser.codegen.handwritten import compress
from fuser.codegen.ptxas import Binary, assemble
from fuser.codegen.recipe import Entry, Recipe
from fuser.codegen.vocabulary.numba_bridge import compile_to_ptx
from fuser.codegen.vocabulary.numba_bridge import global_compiler_lock as global_compiler_lock
from fuser.ir.errors import CompileError
from fuser.schedulers.compressor import CompressorDesign
from fuser.schedulers.gemv import GemvDesign
from fuser.schedulers.matmul.hopper import HopperFootprint
from fuser.schedulers.matmul.scheduler import MatmulDesign
from fuser.schedulers.target import Target

_WORDS = [name for name, value in vars(vocabulary).items() if not inspect.ismodule(value)]


def emit(recipe: Recipe) -> str:
    """A Python module whose last definition is the kernel, or which holds the pieces for a hand-written one."""
    design, entry = recipe.design, recipe.entry
    assert not isinstance(design, CompressorDesign)
    k = Builder(
        f"{'Pieces of a' if recipe.handwritten else 'A'} kernel that fuser generated for {recipe.target.arch}.", _WORDS
    )
    is_hopper = isinstance(design, MatmulDesign) and isinstance(design.footprint, HopperFootprint)
    if recipe.handwritten:
        assert isinstance(design, MatmulDesign)
        parameters, inputs = (
            dict(zip(entry.parameters, k.declare(entry.parameters), strict=True)),
            _module(recipe).INPUTS,
        )
        if is_hopper:
            emit_hopper_pieces(k, parameters, design, entry.tensor_maps, inputs)
        else:
            emit_ampere_pieces(k, parameters, design, inputs)
        return k.source()
    with k.function(f"{design.program.body.name}_{design.kind}", list(entry.parameters)) as (_, values):
        parameters = dict(zip(entry.parameters, values, strict=True))
        if isinstance(design, MatmulDesign) and is_hopper:
            emit_hopper(k, parameters, design, entry.tensor_maps)
        elif isinstance(design, MatmulDesign):
            emit_ampere(k, parameters, design)
        elif isinstance(design, GemvDesign):
            emit_gemv(k, parameters, design, recipe.target.overlaps_launches)
        else:
            emit_tiled(k, parameters, design, entry.parameters["rows"], recipe.target.overlaps_launches)
    return k.source()


def build(recipe: Recipe) -> Binary:
    if isinstance(recipe.design, CompressorDesign):  # None of it is generated.
        return compile_kernel(compress.kernel_for(recipe.design, recipe.target), recipe.entry, recipe.target)
    source = emit(recipe)
    filename = f"<fuser kernel {sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename  # For tracebacks.
    module = ModuleType("fuser_kernel")
    exec(compile(source, filename, "exec"), vars(module))
    *_, last = vars(module).values()
    kernel = _module(recipe).kernel_for(recipe.design, module) if recipe.handwritten else last
    return compile_kernel(kernel, recipe.entry, recipe.target)


def _module(recipe: Recipe) -> ModuleType:
    return importlib.import_module(f"fuser.codegen.handwritten.{recipe.handwritten}")


def compile_kernel(kernel: Callable[..., None], entry: Entry, target: Target) -> Binary:
    """Compile a function written in the vocabulary, whether generated or by hand."""
    bounds = (entry.threads, entry.blocks_per_sm) if entry.blocks_per_sm else (entry.threads,)
    ptx = compile_to_ptx(kernel, list(entry.parameters.values()), target, bounds)
    binary = assemble(ptx := _finish_entry(ptx, f"fuser_{kernel.__name__}", entry), target.arch)
    if binary.spilled_bytes and entry.blocks_per_sm and "setmaxnreg" not in ptx:  # Fewer resident blocks cost less.
        return assemble(re.sub(r"\.minnctapersm \d+", "", ptx), target.arch)
    return binary


def _finish_entry(ptx: str, name: str, entry: Entry) -> str:
    """Add what numba cannot declare, by-value tensor maps and the cluster size, and a name fit for a profiler."""
    ptx = ptx.replace(re.findall(r"\.entry (\w+)", ptx)[0], name)
    for index in map(list(entry.parameters).index, entry.tensor_maps):
        parameter = f"{name}_param_{index}"
        ptx = re.sub(rf"\.param \.[ub]64 {parameter}\b", f".param .align 64 .b8 {parameter}[128]", ptx)
        address = rf"mov.u64 \1, {parameter}; cvta.param.u64 \1, \1;"
        ptx = re.sub(rf"ld\.param\.[ub]64\s+(%\w+), \[{parameter}\];", address, ptx)
        if f"{parameter}[128]" not in ptx or re.search(rf"\[{parameter}\b", ptx):
            raise CompileError(f"NVVM declared or read the tensor map {parameter} in a way that fuser does not know")
    if entry.cluster > 1:
        ptx = re.sub(r"\.entry [^)]*\)", rf"\g<0>\n.reqnctapercluster {entry.cluster}, 1, 1", ptx, count=1)
    return ptx
