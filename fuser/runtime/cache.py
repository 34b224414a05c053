"""The disk cache of compiled kernels and tuned schedules. A hit neither emits source nor imports numba."""

import base64
import functools
import gc
import importlib
import json
import multiprocessing
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any

import platformdirs

from fuser import codegen, ir, schedulers
from fuser.codegen.ptxas import Binary, find_ptxas
from fuser.codegen.recipe import Recipe

FEWEST_TO_FORK = 4
"""Each process has to warm numba up, which takes as long as a few kernels."""


def cache_directory() -> Path:
    return Path(os.environ.get("FUSER_CACHE_DIR") or platformdirs.user_cache_path("fuser")).expanduser()


def binary_for(recipe: Recipe) -> Binary:
    """The recipe's kernel, from the cache or else from the compiler."""
    if entry := load("kernel", repr(recipe)):
        ptx, cubin, report = entry
        return Binary(ptx, base64.b64decode(cubin), report)
    # numba leaves tracebacks in reference cycles. On this thread they would keep the caller's tensors alive.
    with _compiler() as compiler, ThreadPoolExecutor(1) as worker:
        binary = worker.submit(compiler.build, recipe).result()
    _keep(recipe, binary)
    return binary


def fill(recipes: Iterable[Recipe]) -> None:
    """Compile those that the cache lacks on every core. Compiling is mostly Python, so that takes processes."""
    distinct = {repr(recipe): recipe for recipe in recipes}
    missing = [recipe for key, recipe in distinct.items() if not os.access(_path("kernel", key), os.R_OK)]
    workers = min(len(missing), len(os.sched_getaffinity(0)))
    if workers < 2 or len(missing) < FEWEST_TO_FORK or multiprocessing.current_process().daemon:
        return
    # A new interpreter would spend longer importing torch than compiling. A forked one must not inherit numba's lock
    # from another thread, nor collect its parent's CUDA tensors.
    with _compiler() as compiler, ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        with compiler.global_compiler_lock:
            binaries = pool.map(compiler.build, missing)
        for recipe, binary in zip(missing, binaries, strict=True):
            _keep(recipe, binary)


def _keep(recipe: Recipe, binary: Binary) -> None:
    save("kernel", repr(recipe), [binary.ptx, base64.b64encode(binary.cubin).decode(), binary.report])


@contextmanager
def _compiler() -> Iterator[ModuleType]:
    """Importing numba sets off full collections of torch's objects, which take a quarter of a first compilation."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield importlib.import_module("fuser.codegen.compiler")
    finally:
        if was_collecting:
            gc.enable()


def load(kind: str, key: str) -> Any:
    """What was saved under this key, or None if that is missing or damaged."""
    path = _path(kind, key)
    try:
        seal, _, payload = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    return json.loads(payload) if seal == _seal(path, payload) else None


def save(kind: str, key: str, value: Any) -> None:
    """Write aside, then rename, so that concurrent readers and writers only ever see whole entries."""
    path, payload = _path(kind, key), json.dumps(value).encode()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as aside:
            draft = Path(aside, path.name)
            draft.touch(mode=0o600)
            draft.write_bytes(_seal(path, payload) + b"\n" + payload)
            draft.replace(path)
    except OSError as error:
        warnings.warn(f"fuser cannot write to its cache in {path.parent}: {error.strerror}", stacklevel=1)


def _path(kind: str, key: str) -> Path:
    return cache_directory() / f"{sha256((_fingerprint() + key).encode()).hexdigest()}.{kind}"


@functools.cache
def _fingerprint() -> str:
    """A digest of the code that turns a recipe into a binary: fuser's own, and the tools'."""
    digest = sha256()
    for package in (ir, schedulers, codegen):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    tools = [version(name) for name in ("numba-cuda", "numba", "llvmlite", "cuda-toolkit")]
    return f"{digest.hexdigest()} {tools} {find_ptxas().stat().st_size}"


def _seal(path: Path, payload: bytes) -> bytes:
    """An entry starts with this, which exposes one that is cut short, corrupted or under another's name."""
    return sha256(path.name.encode() + payload).hexdigest().encode()
