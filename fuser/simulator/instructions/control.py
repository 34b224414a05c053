"""Branches and exits, and the hints that mean nothing to an interpreter."""

from fuser.simulator.decoder import Decoder, Operation, do_nothing, instruction
from fuser.simulator.errors import Fault, Unsupported
from fuser.simulator.lanes import Lanes
from fuser.simulator.wave import Wave

HINTS = {
    "prefetch": ("global", "local", "const", "param", "L1", "L2", "L2::evict_last", "L2::evict_normal", "tensormap"),
    "cp.async.bulk.prefetch": ("L2", "global", "L2::cache_hint"),
    "cp.async.bulk.prefetch.tensor": ("1d", "2d", "3d", "4d", "5d", "L2", "global", "tile", "L2::cache_hint"),
    "griddepcontrol.wait": (),
    "griddepcontrol.launch_dependents": (),
    "pmevent": (),
    "nanosleep": ("u32",),
}
"""Instructions that change only timing, and their modifiers. Launches never overlap here."""


@instruction(*HINTS)
def hint(d: Decoder) -> Operation:
    d.ignore(*HINTS[d.name])
    return Operation(do_nothing)


@instruction("createpolicy.fractional")
def create_cache_policy(d: Decoder) -> Operation:
    d.ignore("L2::evict_first", "L2::evict_last", "L2::evict_normal", "L2::evict_unchanged", "b64")
    return Operation(do_nothing)


@instruction("setmaxnreg")
def set_register_count(d: Decoder) -> Operation:
    d.choice("inc", "dec")
    d.ignore("sync", "aligned", "u32")
    if d.immediate(d.expect(1)[0]) not in range(24, 257, 8):
        raise Unsupported("the count must be a multiple of 8 from 24 to 256")
    return Operation(do_nothing)


@instruction("bra")
def branch(d: Decoder) -> Operation:
    d.ignore("uni")
    target = d.label(d.expect(1)[0])
    return Operation(lambda wave, lanes: wave.scheduler.jump(target, lanes), reschedules=True, jumps=(target,))


@instruction("ret", "exit")
def leave(d: Decoder) -> Operation:
    d.ignore("uni")
    return Operation(Wave.exit, reschedules=True, jumps=())


@instruction("trap")
def trap(d: Decoder) -> Operation:
    def step(wave: Wave, lanes: Lanes) -> None:
        raise Fault(int(lanes.ids[0]), "the kernel trapped")

    return Operation(step, reschedules=True, jumps=())
