"""The constants of the matmul cost model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    """Clocks, unless stated. `python -m benchmarks.calibrate` fits them together, so none stands alone."""

    # Starting.
    launch: float = 11200
    cluster_launch: float = 450  # For each doubling of the cluster.
    restart: float = 3710  # For each further wave of blocks that take only one tile.
    early_start: float = 1550  # What a block that keeps to half an SM saves by starting early,
    early_fetch: float = 0.0113  # and the share of its first bytes' time.
    early_memory: float = 1.02  # A multiple, for having only half as many bytes in flight.
    crowding: float = 151  # What it loses in a cluster too large to be spread evenly,
    crowded_decoding: float = 0.0911  # and the share of its time to decode, since two of its blocks may land on one SM.

    # One stage's products.
    multiply: float = 1.04  # A multiple of the time at the peak rate.
    power: float = 0.0768  # How much the power limit adds to that when every SM is busy.
    shared_byte: float = 0.00715  # For each byte that wgmma reads from shared memory.
    shallow: float = 0.0118  # What a ring of fewer than four stages adds.
    sync_shared_byte: float = 0.00695  # For each byte that ldmatrix reads.
    sync_step: float = 103
    decode_4: float = 0.0341  # For each code of 4 bits, and of 8.
    decode_8: float = 0.0442
    decode_step: float = 79
    decode_alone: float = 0.898  # What a lone consumer adds to those. More of them hide each other's waits.
    decode_latency: float = 181  # A step waits for the scales that the one before began to load.
    decoded_multiply: float = 0.916
    decoded_sharpness: float = 5.05
    decoded_exchange: float = 0.408
    decode_sharpness: float = 2.3
    promote: float = 0.00343  # For each FP8 sum that is added to its total, and for each wait before that.
    promote_step: float = 124
    promote_scale: float = 9.76  # For each scale that a thread loads.
    promote_share: float = 0.628  # The share of all that which other consumers' products do not hide.
    promote_sharpness: float = 4.4
    sparse_multiply: float = 1.01
    sparse_shared_byte: float = 0.00444  # For each byte that lands in shared memory, which is what bounds these.
    starved: float = 0.385  # The share that a ring of two stages adds.
    last_products: float = 0.229  # How many stages' products are not hidden behind loads.

    # One stage's operands.
    issue_byte: float = 0.0125  # For each byte that an SM fetches.
    issue_sharing: float = 0.207  # The exponent by which multicast divides that.
    issue_16: float = 1.33  # A multiple, for lines aligned to only 16 bytes.
    scale_line: float = 2.11  # For each row of row-major scales, however few bytes it has.
    l2_byte: float = 7.02e-05  # For each byte that L2 serves, to whichever SM.
    l2_crowding: float = 2.99  # The exponent by which that grows with the share of SMs that are busy.
    serve_64: float = 1.03  # Multiples, for lines aligned to only so many bytes.
    serve_32: float = 1.84
    serve_16: float = 1.93
    serve_overfetch: float = 0.397  # Added for cache lines that two tiles both fetch.
    serve_store: float = 0.408  # The same for stores, with more for those that end inside a sector.
    serve_store_16: float = 0.414
    padding: float = 6.74  # The same for what is fetched out of bounds.
    latency: float = 2140

    # Memory, as multiples of the time at peak bandwidth.
    memory: float = 1.32
    memory_once: float = 1.2  # For an operand that is read once, and so pushes nothing out of L2.
    short_lines: float = 0.121  # Added if a stage takes half a cache line of each row, and saved on more.
    memory_shared: float = 0.404  # Added for each doubling of the clusters that read it.
    memory_split: float = 0.302  # And again if they split K, in lines that are not whole cache lines.
    overfetch: float = 0.314  # For cache lines that two tiles both fetch.
    memory_write: float = 0.618
    memory_write_16: float = 0.509  # Added for stores that end inside a sector.
    drain_byte: float = 0.000129  # Clocks for each byte of the last wave's results.

    # The epilogue.
    tile: float = 85.2
    slice: float = 15.6
    turn: float = 0.363  # The share of a ping-pong consumer's epilogue that still delays the other's products.
    last_turn: float = 0.692
    exchange: float = 326  # Adding up a split K.
    exchange_byte: float = 0.109
    exchange_block: float = 15.4

    # The epilogue, for each element of a thread and each warp that shares its scheduler.
    store: float = 10.6
    store_64: float = 2.11  # Added where stores end inside a cache line, and again inside a sector.
    store_16: float = 7.3
    store_transposed: float = 8.94
    stream: float = 15.1  # Loading an input as large as the result.
    scattered: float = 27.9  # Moving an element by itself.

    # A GEMV.
    gemv_launch: float = 10600
    gemv_memory: float = 1.16
    gemv_decode_4: float = 0.00735  # For each code of 4 bits, and of 8.
    gemv_decode_8: float = 0.0114
    gemv_multiply: float = 0.000562  # For each weight and each token that the tensor cores have room for.
    gemv_step: float = 4.17
    gemv_alone: float = 9.99  # What a lone warp adds to those.
    gemv_weights: float = 43.8  # For a warp's loads of 64 bytes of each of a tile's rows,
    gemv_token: float = 2.24  # and for each load of each token's activations.
    gemv_tile: float = 2650
    gemv_latency: float = 419  # For each step.
    gemv_sharpness: float = 2.13

    # The exponents of the norms that combine overlapping costs. Infinity would take their maximum.
    sharpness: float = 10.9
    fetch_sharpness: float = 0.906


RATES = Rates()
