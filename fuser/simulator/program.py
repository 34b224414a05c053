"""A kernel decoded once and for all. Nothing here changes during a launch, so threads can share it."""

import functools
from collections.abc import Iterable

from fuser.simulator import instructions  # noqa: F401 (importing it fills the table of definitions)
from fuser.simulator.decoder import Decoder, Operation
from fuser.simulator.errors import Fault, Unsupported
from fuser.simulator.flow import priorities
from fuser.simulator.lanes import Lanes, round_up
from fuser.simulator.registers import RegisterLayout
from fuser.simulator.syntax import Statement, Variable, parse
from fuser.simulator.wave import Wave


class Segment:
    """Variables laid out one after another."""

    def __init__(self, variables: Iterable[Variable]) -> None:
        self.variables = list(variables)
        self.offsets: dict[str, int] = {}
        self.size = 0
        for variable in self.variables:
            self.offsets[variable.name] = round_up(self.size, variable.alignment)
            self.size = self.offsets[variable.name] + variable.size


class Program:
    def __init__(self, ptx: str) -> None:
        kernel = parse(ptx)
        self.directives = kernel.directives
        self.cluster_shape = (*kernel.directives.get("reqnctapercluster", ()), 1, 1, 1)[:3]
        self.texts = [statement.text for statement in kernel.statements]

        variables = sorted(kernel.variables, key=lambda v: v.size == 0)  # Dynamic shared memory follows the static.
        self.parameters = Segment(kernel.parameters)
        self.globals = Segment(v for v in variables if v.space in ("global", "const"))
        self.shared = Segment(v for v in variables if v.space == "shared")
        self.local = Segment(v for v in variables if v.space == "local")
        self._symbols = {variable.name for variable in kernel.parameters + variables}

        self.registers = RegisterLayout()
        self.operations = [self._decode(statement) for statement in kernel.statements]
        self.joins = {target for operation in self.operations for target in operation.jumps or ()}
        self.priorities = priorities([self._successors(pc) for pc in range(len(self.operations))])

    def _decode(self, statement: Statement) -> Operation:
        try:
            return Decoder(statement, self.registers, self._symbols).decode()
        except Unsupported as error:
            reason = f"unknown instruction: {error}"

        def refuse(wave: Wave, lanes: Lanes) -> None:
            raise Fault(int(lanes.ids[0]), reason)

        return Operation(refuse)

    def _successors(self, pc: int) -> tuple[int, ...]:
        operation = self.operations[pc]
        falls_through = operation.jumps is None or operation.guard is not None
        return (*(operation.jumps or ()), *([pc + 1] if falls_through else []))


@functools.lru_cache(maxsize=32)
def load(ptx: str) -> Program:
    return Program(ptx)
