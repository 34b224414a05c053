"""Lists the schedules that agree with a user's pins and obey the hardware's rules."""

from fuser.schedulers.choice import Refusal
from fuser.schedulers.matmul.ampere import AmpereFootprint
from fuser.schedulers.matmul.footprint import Demands, Footprint
from fuser.schedulers.matmul.hopper import HopperFootprint
from fuser.schedulers.matmul.schedule import MatmulSchedule
from fuser.schedulers.target import Target


def footprint_kind(pins: MatmulSchedule, target: Target) -> type[Footprint]:
    """`wgmma` on Hopper and `mma.sync` elsewhere, unless a pinned field belongs to the other."""
    if pins.instruction_tile:
        uses_wgmma = pins.instruction_tile[0] != 16
    else:
        uses_wgmma = target.is_hopper and pins.async_loads is not False and not pins.double_buffer_reads
    return HopperFootprint if uses_wgmma else AmpereFootprint


def legal_footprints(demands: Demands, target: Target, pins: MatmulSchedule) -> list[Footprint] | Refusal:
    """Every legal schedule, with the tile order left open. If there is none, the nearest miss explains why."""
    kind = footprint_kind(pins, target)
    answers = [kind.of(schedule, demands, target) for schedule in kind.schedules(pins, demands)]
    legal = [answer for answer in answers if isinstance(answer, Footprint)]
    return legal or max((x for x in answers if isinstance(x, Refusal)), key=lambda refusal: refusal.rules_passed)
