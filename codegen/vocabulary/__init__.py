"""The words that kernels are written in. Only this package touches llvmlite, PTX or numba's internals."""

from fuser.codegen.formats import BF16, E4M3, E5M2, F16, F32, F64, I8, I16, I32, I64, PRED, TF32, U8, U32, U64
from fuser.codegen.vocabulary.codecs import *
from fuser.codegen.vocabulary.convert import CONVERSIONS
from fuser.codegen.vocabulary.decoding import *
from fuser.codegen.vocabulary.folds import fold, fold_own, fold_team, neutral
from fuser.codegen.vocabulary.functions import *
from fuser.codegen.vocabulary.layout import Layout, fragment, in_blocks, runs, strips
from fuser.codegen.vocabulary.memory import (
    along,
    clear_padding,
    from_words,
    load,
    load_down,
    load_shared,
    load_words,
    positions,
    prefetch,
    share_row,
    store,
    take,
    trade_in_quads,
)
from fuser.codegen.vocabulary.numba_bridge import device_function
from fuser.codegen.vocabulary.shared import (
    await_copies,
    commit_copies,
    copy_part,
    copy_part_async,
    gather_sums,
    post_sums,
    stage_tile,
    stage_transposed,
    unstage_rows,
)
from fuser.codegen.vocabulary.staging import primitive
from fuser.codegen.vocabulary.threads import (
    admit_next_kernel,
    await_previous_kernel,
    await_turn,
    block_count,
    block_index,
    block_sync,
    cluster_rendezvous,
    cluster_sync,
    divide,
    divide_by_inverse,
    elect_one,
    give_turn,
    grow_registers,
    lane_index,
    next_stage,
    overlap_launches,
    shared_base,
    shrink_registers,
    skip_stages,
    thread_index,
    walk_bands,
    warp_index,
)
from fuser.codegen.vocabulary.tma import (
    await_stores,
    barrier_arrive,
    barrier_expect,
    barrier_wait,
    barriers_init,
    commit_stores,
    fence_barrier_init,
    l2_policy,
    prefetch_map,
    publish_to_tma,
    tma_load,
    tma_prefetch,
    tma_store,
)
from fuser.codegen.vocabulary.warp_mma import Mma, mma_decoded, mma_sync, read_fragments, zeros
from fuser.codegen.vocabulary.warpgroup_mma import (
    Decoding,
    Wgmma,
    keep_order,
    promote,
    read_metadata,
    wgmma,
    wgmma_decoded,
    wgmma_retire_all,
    wgmma_retire_previous,
    wgmma_start,
    wgmma_wait,
)
from fuser.ir.assembly import Tiling
from fuser.schedulers.matmul.footprint import MetadataTile, OperandTile, Part
from fuser.schedulers.teams import Team

pred, u8, u32, u64 = (CONVERSIONS[format] for format in (PRED, U8, U32, U64))
i8, i16, i32, i64 = (CONVERSIONS[format] for format in (I8, I16, I32, I64))
e4m3, e5m2, f16, bf16, f32, f64 = (CONVERSIONS[format] for format in (E4M3, E5M2, F16, BF16, F32, F64))
