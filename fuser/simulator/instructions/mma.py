"""A warp's matrix instructions: `ldmatrix`, `stmatrix` and `mma.sync`."""

import numpy as np

from fuser.simulator.decoder import Decoder, Operation, instruction
from fuser.simulator.errors import Unsupported
from fuser.simulator.formats import Array
from fuser.simulator.instructions import fragments
from fuser.simulator.instructions.fragments import ACCUMULATORS, OPERAND_BYTES
from fuser.simulator.instructions.warp import everyone
from fuser.simulator.lanes import WARP, Lanes
from fuser.simulator.memory import CHUNK
from fuser.simulator.wave import Wave

WORDS = np.dtype(np.uint32).char


def read_words(wave: Wave, lanes: Lanes, rows: Array) -> Array:
    """A copy of some 32-bit registers, as [register, lane]."""
    return wave.registers[WORDS][_block(lanes, rows)]


def write_words(wave: Wave, lanes: Lanes, rows: Array, words: Array) -> None:
    wave.registers[WORDS][_block(lanes, rows)] = words


def _block(lanes: Lanes, rows: Array) -> tuple[Array, slice | Array]:
    return (rows, lanes.index) if isinstance(lanes.index, slice) else (rows[:, None], lanes.index)


@instruction("ldmatrix.sync.aligned", "stmatrix.sync.aligned")
def move_matrices(d: Decoder) -> Operation:
    """Lane 8i + r gives the address of row r of matrix i, and register i of each lane holds a word of that matrix."""
    loads = d.name.startswith("ld")
    count, transposed, space = int(d.choice("x1", "x2", "x4")[1]), d.flag("trans"), d.space()
    d.choice("m8n8")
    d.choice("b16")
    vector, pointer = d.expect(2) if loads else d.expect(2)[::-1]
    rows, address = d.rows(vector), d.address(pointer, space)
    if len(rows) != count:
        raise Unsupported(f"it needs {count} registers")

    def orient(matrices: Array) -> Array:
        elements = np.ascontiguousarray(matrices).view(np.uint16).reshape(-1, 8, 8)
        return np.ascontiguousarray(elements.swapaxes(1, 2) if transposed else elements).view(np.uint32)

    def step(wave: Wave, lanes: Lanes) -> None:
        pointing = lanes.where(lanes.ids % WARP < 8 * count) if count < 4 else lanes
        addresses = address(wave, pointing)
        if loads:
            matrices = orient(wave.space(space).load(pointing, addresses, CHUNK))
            write_words(wave, lanes, rows, matrices.reshape(-1, count, WARP).swapaxes(0, 1).reshape(count, -1))
        else:
            matrices = read_words(wave, lanes, rows).reshape(count, -1, WARP).swapaxes(0, 1)
            wave.space(space).store(pointing, addresses, orient(matrices).reshape(-1, 4))

    return Operation(step, everyone(WARP))


@instruction("mma.sync.aligned")
def multiply(d: Decoder) -> Operation:
    depth = int(d.choice("m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32").partition("k")[2])
    d.choice("row")
    d.choice("col")
    saturating = d.flag("satfinite")
    d_kind, a_kind, b_kind = d.choice(*ACCUMULATORS), d.choice(*OPERAND_BYTES), d.choice(*OPERAND_BYTES)
    c_kind = d.choice(*ACCUMULATORS)
    d_rows, a_rows, b_rows, c_rows = map(d.rows, d.expect(4))
    chunks = depth * OPERAND_BYTES[a_kind] // CHUNK
    needed = [2 if d_kind == "f16" else 4, 2 * chunks, chunks, 2 if c_kind == "f16" else 4]
    if [len(d_rows), len(a_rows), len(b_rows), len(c_rows)] != needed:
        raise Unsupported(f"its operands need {needed} registers")

    def step(wave: Wave, lanes: Lanes) -> None:
        a = fragments.a_matrix(read_words(wave, lanes, a_rows), a_kind)
        b = fragments.b_matrix(read_words(wave, lanes, b_rows), b_kind)
        c = fragments.accumulator_matrix(read_words(wave, lanes, c_rows), c_kind)
        sums = fragments.round_sums(a @ b + c, d_kind, saturating)
        write_words(wave, lanes, d_rows, fragments.accumulator_words(sums, d_kind))

    return Operation(step, everyone(WARP))
