"""Who a thread is, which tile its block takes, and how threads wait for each other."""

from llvmlite import ir

from fuser.codegen.formats import U32, U64
from fuser.codegen.vocabulary.convert import convert
from fuser.codegen.vocabulary.functions import minimum, where
from fuser.codegen.vocabulary.layout import SCALAR
from fuser.codegen.vocabulary.staging import primitive
from fuser.codegen.vocabulary.tile import WORD, Operand, Tile, instruction, llvm, ptx


def _special(register: str) -> Tile:
    return Tile.from_ptx(f"mov.u32 {{out}}, %{register};")


@primitive
def thread_index() -> Tile:
    return _special("tid.x")


@primitive
def block_threads() -> Tile:
    return _special("ntid.x")


@primitive
def block_index() -> Tile:
    return _special("ctaid.x")


@primitive
def block_count() -> Tile:
    return _special("nctaid.x")


@primitive
def lane_index() -> Tile:
    return thread_index() % 32


@primitive
def warp_index() -> Tile:
    """The shuffle tells ptxas that all lanes agree, so what follows from it can live in uniform registers."""
    return Tile(U32, SCALAR, [shuffle((thread_index() // 32).scalar, 0)])


def shuffle(word: ir.Value, lane: Tile | int) -> ir.Value:
    """The value that another lane of the warp holds."""
    return ptx("shfl.sync.idx.b32 {out}, {0}, {1}, 31, 0xffffffff;", word, lane, returns=[WORD])[0]


def butterfly(word: ir.Value, distance: int) -> ir.Value:
    """The value that the lane holds whose index differs in the bits of `distance`."""
    return ptx("shfl.sync.bfly.b32 {out}, {0}, {1}, 31, 0xffffffff;", word, distance, returns=[WORD])[0]


@primitive
def elect_one() -> Tile:
    """True in one lane of the warp, and in the same lane every time."""
    text = "{{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 {out}, 1, 0, p; }}"
    return Tile.from_ptx(text, pure=False) != 0


@primitive
def shared_base() -> Tile:
    """The address of the block's dynamic shared memory, aligned for the widest swizzle."""
    module = llvm().module
    if "smem" not in module.globals:
        variable = ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), 0), "smem", addrspace=3)
        variable.linkage, variable.align = "external", 1024
    return Tile(U32, SCALAR, [llvm().ptrtoint(module.globals["smem"], WORD)])


@primitive
def divide(a: Tile, b: Operand) -> tuple[Tile, Tile]:
    """The quotient and remainder of unsigned numbers."""
    quotient = a // b
    return quotient, a - quotient * b


@primitive
def divide_by_inverse(a: Tile, b: Tile, inverse: Tile) -> tuple[Tile, Tile]:
    """As `divide` for numbers below 2^31, in a quarter of the instructions. `inverse` is 2^63 / b, rounded up."""
    quotient = convert(U32, instruction("mul.hi.u64", convert(U64, a * 2), inverse))
    return quotient, a - quotient * b


@primitive
def walk_bands(tile: Tile, down: Tile, across: Tile, band: Tile) -> tuple[Tile, Tile]:
    """The row and column of the n-th tile, going down each column of a band of rows before the next column."""
    index, within = divide(tile, band * across)
    column, row = divide(within, minimum(band, down - index * band))
    return index * band + row, column


@primitive
def next_stage(stage: Tile, phase: Tile, stages: int) -> tuple[Tile, Tile]:
    """One step round a ring. The phase is the parity of the laps completed."""
    wraps = stage == stages - 1
    return where(wraps, 0, stage + 1), where(wraps, phase ^ 1, phase)


@primitive
def skip_stages(stage: Tile, phase: Tile, stages: int, count: Tile) -> tuple[Tile, Tile]:
    laps, stage = divide(stage + count, stages)
    return stage, phase ^ (laps & 1)


@primitive
def warp_sync() -> None:
    ptx("bar.warp.sync 0xffffffff;")


@primitive
def block_sync() -> None:
    ptx("bar.sync 0;")


@primitive
def cluster_sync() -> None:
    """Wait for the cluster's threads that have not exited, and see their writes to shared memory."""
    ptx("fence.release.sync_restrict::shared::cta.cluster;")  # The barrier's own release would flush global writes too.
    cluster_rendezvous()


@primitive
def cluster_rendezvous() -> None:
    """A cheaper wait, which publishes only what a fence has already released."""
    ptx("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;")


@primitive
def await_turn(barrier: Tile | int, threads: int) -> None:
    ptx("bar.sync {0}, {1};", barrier, threads)


@primitive
def give_turn(barrier: Tile | int, threads: int) -> None:
    ptx("bar.arrive {0}, {1};", barrier, threads)


@primitive
def await_previous_kernel() -> None:
    """Until this, a kernel that started early must not read or write global memory."""
    ptx("griddepcontrol.wait;")


@primitive
def admit_next_kernel() -> None:
    """Once every block has said so, the next kernel's blocks may start wherever there is room."""
    ptx("griddepcontrol.launch_dependents;")


@primitive
def overlap_launches() -> None:
    await_previous_kernel()
    admit_next_kernel()


@primitive
def shrink_registers(count: int) -> None:
    ptx("setmaxnreg.dec.sync.aligned.u32 {0};", count)


@primitive
def grow_registers(count: int) -> None:
    ptx("setmaxnreg.inc.sync.aligned.u32 {0};", count)
