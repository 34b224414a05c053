"""The state spaces. Every access is checked for range and alignment."""

from __future__ import annotations

import bisect
import ctypes
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

import numpy as np

from fuser.simulator.errors import Fault
from fuser.simulator.formats import Array
from fuser.simulator.lanes import Lanes, Topology, distinct, round_up
from fuser.simulator.registers import POISON

WINDOW_SHIFT = 56
WINDOWS = {"global": 0, "const": 0, "shared": 1, "local": 2, "param": 3}
"""The top byte of a generic address in each space. Host addresses have zero there."""

RANK_SHIFT = 24
SHARED_START = 1024
"""As on Hopper, a shared address holds the block's rank in its top byte, and the first kilobyte is the system's."""

CHUNK = 16
"""The bytes that swizzling keeps together, and the widest access a thread can make."""


def swizzle(offsets: Array, span: int) -> Array:
    """Where shared memory keeps a byte: the number of its 128-byte line permutes the chunks within each span."""
    return offsets ^ (offsets >> 3 & span - CHUNK) if span else offsets


class Space(ABC):
    """Memory that lanes address. `locate` turns their addresses into offsets in `data`."""

    name: str
    data: Array

    def locate(self, lanes: Lanes, addresses: Array, size: int | Array, alignment: int) -> Array:
        lanes.forbid(
            addresses & alignment - 1,
            lambda i: f"misaligned access: {self.name} address {addresses[i]:#x} is not a multiple of {alignment}",
        )
        offsets, outside = self._translate(lanes, addresses, size)
        lanes.forbid(
            outside,
            lambda i: (
                f"out-of-range access: {np.broadcast_to(size, lanes.count)[i]} bytes at {self.name} address "
                f"{addresses[i]:#x} are outside {self.extent()}"
            ),
        )
        return offsets

    def read(self, offsets: Array, size: int) -> Array:
        """`size` bytes from each aligned offset, along a new last axis."""
        return self.data.view(f"V{size}").take(offsets // size)[..., None].view(np.uint8)

    def write(self, offsets: Array, values: Array) -> None:
        """Write the last axis of `values` at each aligned offset."""
        size = values.shape[-1] * values.itemsize
        self.data.view(f"V{size}")[offsets // size] = np.ascontiguousarray(values).view(f"V{size}")[..., 0]

    def load(self, lanes: Lanes, addresses: Array, size: int) -> Array:
        return self.read(self.locate(lanes, addresses, size, size), size)

    def store(self, lanes: Lanes, addresses: Array, values: Array) -> None:
        size = values.shape[-1] * values.itemsize
        self._store_at(self.locate(lanes, addresses, size, size), values)

    def _store_at(self, offsets: Array, values: Array) -> None:
        """A thread's own write, as opposed to an asynchronous one."""
        self.write(offsets, values)

    @abstractmethod
    def _translate(self, lanes: Lanes, addresses: Array, size: int | Array) -> tuple[Array, Array]:
        """Offsets in `data`, and which accesses are out of range."""

    @abstractmethod
    def extent(self) -> str:
        """What may be accessed, in words."""


class GlobalSpace(Space):
    """The host's own memory, of which only the given ranges are ever touched."""

    name = "global"

    def __init__(self, ranges: Iterable[range]) -> None:
        # An empty range at zero gives every address a range to be compared with.
        self._starts, self._stops = [0], [0]
        for each in sorted(filter(None, ranges), key=lambda each: each.start):
            if each.start <= self._stops[-1]:
                self._stops[-1] = max(self._stops[-1], each.stop)
            else:
                self._starts.append(each.start)
                self._stops.append(each.stop)
        self._bounds = np.array([self._starts, self._stops])
        self.base = min(self._starts[1:], default=0) // CHUNK * CHUNK
        size = round_up(self._stops[-1] - self.base, CHUNK)
        window = (ctypes.c_uint8 * size).from_address(self.base)
        self.data = np.frombuffer(memoryview(window), np.uint8) if size else np.empty(0, np.uint8)

    def holds(self, start: int, stop: int) -> bool:
        return start > 0 and stop <= self._stops[bisect.bisect_right(self._starts, start) - 1]

    def outside(self, addresses: Array, size: int | Array) -> Array:
        starts, stops = self._bounds
        return (addresses <= 0) | (addresses > stops.take(starts.searchsorted(addresses, "right") - 1) - size)

    def _translate(self, lanes: Lanes, addresses: Array, size: int | Array) -> tuple[Array, Array]:
        if isinstance(size, int) and self.holds(int(addresses.min()), int(addresses.max()) + size):
            return addresses - self.base, np.zeros(1, bool)
        return addresses - self.base, self.outside(addresses, size)

    def extent(self) -> str:
        return "every argument's memory"


class ParameterSpace(Space):
    name = "param"

    def __init__(self, contents: bytes) -> None:
        self._size = len(contents)
        self.data = np.frombuffer(contents.ljust(round_up(self._size, CHUNK), b"\0"), np.uint8)

    def store(self, lanes: Lanes, addresses: Array, values: Array) -> None:
        raise Fault(int(lanes.ids[0]), "kernel parameters are read-only")

    def _translate(self, lanes: Lanes, addresses: Array, size: int | Array) -> tuple[Array, Array]:
        return addresses, (addresses < 0) | (addresses > self._size - size)

    def extent(self) -> str:
        return f"the {self._size} bytes of parameters"


class LocalSpace(Space):
    name = "local"

    def __init__(self, lanes: int, size: int) -> None:
        self._size, self._pitch = size, round_up(size, CHUNK)
        self.data = np.full(lanes * self._pitch, POISON, np.uint8)

    def _translate(self, lanes: Lanes, addresses: Array, size: int | Array) -> tuple[Array, Array]:
        return lanes.ids * self._pitch + addresses, (addresses < 0) | (addresses > self._size - size)

    def extent(self) -> str:
        return f"the thread's {self._size} bytes"


class SharedSpace(Space):
    """The shared memory of every block of a wave, as `shared::cta` addresses it."""

    name = "shared"

    def __init__(self, topology: Topology, size: int) -> None:
        self._topology, self.size = topology, size
        self.pitch = round_up(SHARED_START + size, 1024)  # So that offsets swizzle as addresses do.
        self.data = np.full(topology.blocks * self.pitch, POISON, np.uint8)
        self.unfenced = np.zeros(len(self.data) // CHUNK, bool)
        """The chunks that threads have stored to since their block's last `fence.proxy.async`."""

    def require_fenced(self, lane: int, chunks: Array) -> None:
        """TMA and wgmma read through the async proxy, which need not see a thread's stores until it is fenced."""
        if np.count_nonzero(self.unfenced[chunks // CHUNK]):
            raise Fault(lane, "this reads shared memory that threads have written with no fence.proxy.async since")

    def _store_at(self, offsets: Array, values: Array) -> None:
        self.write(offsets, values)
        self.unfenced[offsets // CHUNK] = True

    def _translate(self, lanes: Lanes, addresses: Array, size: int | Array) -> tuple[Array, Array]:
        inside = addresses - (self._topology.rank[lanes.index] << RANK_SHIFT)
        return self._topology.block[lanes.index] * self.pitch + inside, self.beyond(inside, size)

    def beyond(self, inside: Array, size: int | Array) -> Array:
        return (inside < SHARED_START) | (inside > SHARED_START + self.size - size)

    def extent(self) -> str:
        return f"the block's {self.size} bytes, which start at {SHARED_START:#x}"


class ClusterSpace(Space):
    """The same memory as `shared::cluster` addresses it, which reaches the other blocks of the cluster."""

    name = "shared::cluster"

    def __init__(self, shared: SharedSpace, topology: Topology, live_threads: Array) -> None:
        self._shared, self._topology, self._live_threads = shared, topology, live_threads
        self.data = shared.data

    def _store_at(self, offsets: Array, values: Array) -> None:
        self._shared._store_at(offsets, values)

    def _translate(self, lanes: Lanes, addresses: Array, size: int | Array) -> tuple[Array, Array]:
        cluster_size = self._topology.cluster_size
        rank, inside = np.divmod(addresses, 1 << RANK_SHIFT)
        lanes.forbid(rank >= cluster_size, lambda i: f"a cluster of {cluster_size} has no block of rank {rank[i]}")
        block = self._topology.cluster[lanes.index] * cluster_size + rank
        lanes.forbid(self._live_threads[block] == 0, lambda i: f"the block of rank {rank[i]} has exited")
        return block * self._shared.pitch + inside, self._shared.beyond(inside, size)

    def extent(self) -> str:
        return self._shared.extent()


class GenericSpace:
    """Sends each access to the space whose window holds its address."""

    def __init__(self, spaces: dict[str, Space]) -> None:
        self._global = spaces["global"]
        self._windows = {WINDOWS[name]: spaces[name] for name in ("local", "param")}
        self._windows[WINDOWS["shared"]] = spaces["shared::cluster"]

    def load(self, lanes: Lanes, addresses: Array, size: int) -> Array:
        values = np.empty((lanes.count, size), np.uint8)
        for space, chosen, inside in self._route(addresses):
            values[chosen] = space.load(lanes.where(chosen), inside, size)
        return values

    def store(self, lanes: Lanes, addresses: Array, values: Array) -> None:
        for space, chosen, inside in self._route(addresses):
            space.store(lanes.where(chosen), inside, values[chosen])

    def _route(self, addresses: Array) -> Iterator[tuple[Space, Array, Array]]:
        windows = addresses >> WINDOW_SHIFT
        for window in distinct(windows):
            chosen = windows == window
            if window in self._windows:
                yield self._windows[window], chosen, addresses[chosen] - (window << WINDOW_SHIFT)
            else:
                yield self._global, chosen, addresses[chosen]
