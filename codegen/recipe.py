"""A recipe: everything that a kernel's binary depends on, apart from fuser's own source and the toolchain."""

from dataclasses import dataclass

from fuser.codegen.binding import Launch, Mapped
from fuser.codegen.formats import Format
from fuser.schedulers.compressor import CompressorDesign
from fuser.schedulers.gemv import GemvDesign
from fuser.schedulers.matmul.scheduler import MatmulDesign
from fuser.schedulers.target import Target
from fuser.schedulers.tiles import TileDesign


@dataclass(frozen=True)
class Entry:
    """A kernel's interface."""

    parameters: dict[str, Format]
    tensor_maps: tuple[str, ...]
    """The parameters that are passed as 128-byte tensor maps. The kernel sees their addresses."""
    threads: int
    cluster: int = 1
    blocks_per_sm: int | None = None

    @classmethod
    def of(cls, launch: Launch) -> "Entry":
        formats = {name: argument.format for name, argument in launch.arguments.items()}
        maps = tuple(name for name, argument in launch.arguments.items() if isinstance(argument, Mapped))
        return cls(formats, maps, launch.geometry.block[0], launch.cluster, launch.blocks_per_sm)


@dataclass(frozen=True)
class Recipe:
    """It holds no size, stride or address, so its text is the cache key of every launch that shares its binary."""

    design: MatmulDesign | GemvDesign | TileDesign | CompressorDesign
    entry: Entry
    target: Target
    handwritten: str | None = None
    """The module in `codegen.handwritten` whose kernel runs, if only the design's pipeline is generated."""
