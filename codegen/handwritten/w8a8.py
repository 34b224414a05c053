"""The W8A8 kernel. Its ring, mainloop, loads and stores are the pieces that generated matmuls are made of."""

from collections.abc import Callable
from typing import Any

from fuser.codegen.formats import FORMATS
from fuser.codegen.vocabulary import CONVERSIONS, f32, primitive
from fuser.codegen.vocabulary.tile import Tile
from fuser.schedulers.matmul.hopper import HopperFootprint
from fuser.schedulers.matmul.scheduler import MatmulDesign
from fuser.schedulers.segment import ACCUMULATORS

INPUTS = (ACCUMULATORS[0], "alpha", "token_scale", "channel_scale", "bias", "beta", "out")
"""What `finish` passes to `rescale`."""


def kernel_for(design: MatmulDesign, pipeline: Any) -> Callable[..., None]:
    narrow = CONVERSIONS[FORMATS[design.program.writes[0].dtype]]

    @primitive
    def rescale(
        sums: Tile,
        alpha: Tile,
        token_scale: Tile | None,
        channel_scale: Tile | None,
        bias: Tile | None,
        beta: Tile | None,
        old: Tile | None,
    ) -> Tile:
        """One slice of a tile. A sum can be far past fp16's range, so it is scaled in fp32 and rounded once."""
        result = f32(sums) * (f32(alpha) if token_scale is None else f32(alpha) * f32(token_scale))
        if channel_scale is not None:
            result *= f32(channel_scale)
        if bias is not None:
            result += f32(bias)
        if beta is not None:
            result += f32(beta) * f32(old)
        return narrow(result)

    def hopper_w8a8(parameters: Any) -> None:
        block, warp = pipeline.start(parameters)
        if warp < 4:
            pipeline.produce(block)
        else:
            consumer, tile, tiles, stride = pipeline.enter(block)
            while tile < tiles:
                product = pipeline.multiply(consumer, tile)
                consumer = pipeline.finish(product, rescale)
                tile += stride
            pipeline.leave(consumer)

    def ampere_w8a8(parameters: Any) -> None:
        pipeline.finish(pipeline.multiply(parameters), rescale)

    return hopper_w8a8 if isinstance(design.footprint, HopperFootprint) else ampere_w8a8
