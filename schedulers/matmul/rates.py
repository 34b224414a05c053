"""The constants of the matmul cost model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    """Clocks, unless stated. `python -m benchmarks.calibrate` fits them together, so none stands alone."""

    # Starting.
    launch: float = 11200
    cluster_launch: float = 307  # For each doubling of the cluster.

    # One stage's products.
    multiply: float = 1.05  # A multiple of the time at the peak rate.
    power: float = 0.0498  # How much the power limit adds to that when every SM is busy.
    shared_byte: float = 0.00629  # For each byte that wgmma reads from shared memory.
    shallow: float = 0.0206  # What a ring of fewer than four stages adds.
    sync_on_hopper: float = 0.71  # mma.sync's time over wgmma's.
    sync_shared_byte: float = 0.0101  # For each byte that ldmatrix reads.
    sync_step: float = 96.2

    # One stage's operands.
    issue_byte: float = 0.0124  # For each byte that an SM fetches.
    issue_sharing: float = 0.27  # The exponent by which multicast divides that.
    issue_16: float = 1.09  # A multiple, for lines aligned to only 16 bytes.
    l2_byte: float = 0.000136  # For each byte that L2 serves, to whichever SM.
    l2_crowding: float = 1.85  # The exponent by which that grows with the share of SMs that are busy.
    serve_64: float = 1.07  # Multiples, for lines aligned to only so many bytes.
    serve_32: float = 1.48
    serve_16: float = 2.25
    serve_overfetch: float = 0.266  # Added for cache lines that two tiles both fetch.
    serve_store: float = 0.446  # The same for stores, with more for those that end inside a sector.
    serve_store_16: float = 0.234
    padding: float = 4.44  # The same for what is fetched out of bounds.
    latency: float = 2070

    # Memory, as multiples of the time at peak bandwidth.
    memory: float = 2.17
    memory_once: float = 1.26  # For an operand that is read once, and so pushes nothing out of L2.
    memory_shared: float = 0.422  # Added for each doubling of the clusters that read it.
    overfetch: float = 0.245  # For cache lines that two tiles both fetch.
    memory_write: float = 0.184
    memory_write_16: float = 0.522  # Added for stores that end inside a sector.
    drain_byte: float = 0.000114  # Clocks for each byte of the last wave's results.

    # The epilogue.
    tile: float = 59.1
    slice: float = 27.6
    turn: float = 0.392  # The share of a ping-pong consumer's epilogue that still delays the other's products.
    last_turn: float = 0.744
    exchange: float = 569  # Adding up a split K.
    exchange_byte: float = 0.0876
    exchange_block: float = 40.7

    # The epilogue, for each element of a thread and each warp that shares its scheduler.
    instruction: float = 0.585
    store: float = 11.1
    store_64: float = 1.31  # Added where stores end inside a cache line, and again inside a sector.
    store_16: float = 7.33
    store_transposed: float = 9.9
    stream: float = 17.4  # Loading an input as large as the result.
    scattered: float = 19.3  # Moving an element by itself.

    # The exponents of the norms that combine overlapping costs. Infinity would take their maximum.
    sharpness: float = 8.24
    fetch_sharpness: float = 1.36


RATES = Rates()
