"""The register file: for each width, a row per register and a column per lane."""

from collections.abc import Callable, Hashable

import numpy as np

from fuser.simulator.formats import DTYPES, Array

POISON = 0xFF
"""The byte that fills whatever has not been written. Repeated, it is a NaN in every floating-point format."""


def bank_of(dtype: np.dtype) -> np.dtype:
    """The dtype of the rows that hold registers of this type."""
    return dtype if dtype.kind == "b" else np.dtype(f"u{dtype.itemsize}")


class RegisterLayout:
    """Gives rows to registers. Immediates, special registers and symbols get rows too, so all operands read alike."""

    def __init__(self) -> None:
        self._rows: dict[np.dtype, dict[Hashable, int]] = {bank_of(dtype): {} for dtype in DTYPES.values()}
        self._presets: dict[tuple[np.dtype, int], int | str] = {}

    @property
    def bytes_per_lane(self) -> int:
        return sum(bank.itemsize * len(rows) for bank, rows in self._rows.items())

    def row(self, bank: np.dtype, key: Hashable) -> int:
        rows = self._rows[bank]
        return rows.setdefault(key, len(rows))

    def preset(self, bank: np.dtype, value: int | str) -> int:
        """The row that holds these bits, or the value of this special register or symbol."""
        row = self.row(bank, value)
        self._presets[bank, row] = value
        return row

    def allocate(self, lanes: int, value_of: Callable[[str], Array | int]) -> dict[str, Array]:
        """A fresh register file, viewed as every dtype and keyed by the dtype's character."""
        banks = {bank: np.empty((len(rows), lanes), bank) for bank, rows in self._rows.items()}
        for bank, rows in banks.items():
            rows.view(np.uint8).fill(0 if bank.kind == "b" else POISON)
        for (bank, row), value in self._presets.items():
            banks[bank][row] = np.asarray(value_of(value)).astype(bank) if isinstance(value, str) else value
        return {dtype.char: banks[bank_of(dtype)].view(dtype) for dtype in DTYPES.values()}
