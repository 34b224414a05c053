"""A PTX interpreter that stands in for the CUDA driver, and is stricter than a GPU. See docs/simulator.md."""

from fuser.simulator.errors import SimulationError
from fuser.simulator.launch import run

__all__ = ["SimulationError", "run"]
