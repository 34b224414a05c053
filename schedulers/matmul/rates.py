"""The constants of the matmul cost model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    """Clocks, unless stated. `python -m benchmarks.calibrate` fits them together, so none stands alone."""

    # Starting.
    launch: float = 10900
    cluster_launch: float = 205  # For each doubling of the cluster.

    # One stage's products.
    multiply: float = 0.916  # A multiple of the time at the peak rate.
    power: float = 0.254  # How much the power limit adds to that when every SM is busy.
    shared_byte: float = 0.00456  # For each byte that wgmma reads from shared memory.
    sync_on_hopper: float = 1.4  # mma.sync's time over wgmma's.
    sync_shared_byte: float = 0.002  # For each byte that ldmatrix reads.
    sync_step: float = 40

    # One stage's operands.
    issue_byte: float = 0.0109  # For each byte that an SM fetches.
    issue_sharing: float = 0.235  # The exponent by which multicast divides that.
    issue_16: float = 1.06  # A multiple, for lines aligned to only 16 bytes.
    l2_byte: float = 0.000195  # For each byte that L2 serves, to whichever SM.
    serve_64: float = 1.33  # Multiples, for lines aligned to only so many bytes.
    serve_32: float = 1.37
    serve_16: float = 1.73
    padding: float = 1  # The same for what is fetched out of bounds.
    latency: float = 2010

    # Memory, as multiples of the time at peak bandwidth.
    memory: float = 3.07
    memory_once: float = 1.32  # For an operand that is read once, and so pushes nothing out of L2.
    memory_shared: float = 0.236  # Added to that if several blocks read it.
    overfetch: float = 0.175  # For cache lines that two tiles both fetch.
    memory_write: float = 0.422
    drain_byte: float = 0.000126  # Clocks for each byte of the last wave's results.

    # The epilogue.
    tile: float = 311
    slice: float = 108
    turn: float = 0.453  # The share of a ping-pong consumer's epilogue that still delays the other's products.
    last_turn: float = 0.533
    exchange: float = 402  # Adding up a split K.
    exchange_byte: float = 0.0822
    exchange_block: float = 64.2

    # The epilogue, for each element of a thread and each warp that shares its scheduler.
    instruction: float = 0.627
    store: float = 4.67
    store_64: float = 0.587  # Added where stores end inside a cache line, and again inside a sector.
    store_16: float = 6.02
    store_transposed: float = 6
    stream: float = 17.2  # Loading an input as large as the result.
    scattered: float = 14  # Moving an element by itself.

    # The exponents of the norms that combine overlapping costs. Infinity would take their maximum.
    sharpness: float = 6.99
    fetch_sharpness: float = 2.59


RATES = Rates()
