"""PTX to cubin. This goes through ptxas because numba's linker builds relocatable code, which drops `setmaxnreg`."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from cuda.pathfinder import find_nvidia_binary_utility

from fuser.ir.errors import CompileError


@dataclass(frozen=True)
class Binary:
    """One assembled kernel, with the PTX it came from and the assembler's report."""

    ptx: str
    cubin: bytes
    report: str

    @property
    def entry(self) -> str:
        return re.findall(r"\.entry (\w+)", self.ptx)[0]

    @property
    def registers(self) -> int:
        return int(re.findall(r"Used (\d+) registers", self.report)[0])

    @property
    def spilled_bytes(self) -> int:
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self.report)))


def find_ptxas() -> Path:
    path = find_nvidia_binary_utility("ptxas")
    if path is None:
        raise CompileError("ptxas was not found; install it with `pip install 'cuda-toolkit[nvcc]'`")
    return Path(path)


def assemble(ptx: str, arch: str) -> Binary:
    """Assemble one kernel for an architecture such as "sm_90a"."""
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        command = [str(find_ptxas()), "-v", f"-arch={arch}", str(source), "-o", str(cubin)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        # ptxas only mentions in passing that it serialised wgmma or ignored setmaxnreg. Either ruins the kernel.
        if done.returncode or "Potential Performance Loss" in done.stderr:
            raise CompileError(f"ptxas could not build the kernel as written:\n{done.stderr}")
        return Binary(ptx, cubin.read_bytes(), done.stderr)
