"""What the functions that encode and decode narrow numbers mean, in torch. The device code reaches the same bits."""

import torch

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def round_to_int(x: torch.Tensor) -> torch.Tensor:
    """To the nearest, ties to even. It saturates, and NaN gives 0."""
    return x.double().nan_to_num(0).round().clamp(-(2**31), 2**31 - 1).int()


def biased_exponent(x: torch.Tensor) -> torch.Tensor:
    return x.view(torch.int32) >> 23 & 255


def power_of_two(exponent: torch.Tensor) -> torch.Tensor:
    """2 to the power of a biased exponent."""
    return torch.exp2(exponent.double() - 127).float()


def from_e2m1(code: torch.Tensor) -> torch.Tensor:
    magnitudes = torch.tensor(_E2M1, device=code.device)
    return torch.cat([magnitudes, -magnitudes]).float()[code]


def to_e2m1(x: torch.Tensor) -> torch.Tensor:
    """To the nearest, ties to the even code. It saturates, and keeps the sign of a zero."""
    below, fraction = _between_codes(x)
    return _signed(below + ((fraction > 0.5) | ((fraction == 0.5) & (below % 2 == 1))), x)


def scaled_to_e2m1(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Of the fp32 quotient by a positive scale."""
    return to_e2m1(x.abs() / scale) | _signed(torch.zeros_like(x), x)


def to_e2m1_stochastic(x: torch.Tensor, random: torch.Tensor) -> torch.Tensor:
    """Round up if the low bits of `random` carry the fraction over. They are as many as the fraction has."""
    below, fraction = _between_codes(x)
    unit = 2 ** (24 - below.clamp(max=2))
    return _signed(below + ((fraction * unit + (random & unit - 1) >= unit) & (x.abs() > 0.25)), x)


def _between_codes(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The code at or below a magnitude, and the share of the way from there to the next. NaN counts as zero."""
    grid, magnitude = torch.tensor(_E2M1, dtype=torch.float64, device=x.device), x.abs().nan_to_num(0).clamp(max=6)
    below = (torch.bucketize(magnitude.double().contiguous(), grid, right=True) - 1).clamp(max=6)
    return below, (magnitude - grid[below]) / grid.diff()[below]


def _signed(code: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return (code + 8 * (x.signbit() & ~x.isnan())).int()


def nibble(byte: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """The low half of a byte for an even index, and the high half for an odd one."""
    return byte >> 4 * (index & 1) & 15


def as_nibble(code: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """The inverse of `nibble`."""
    return code << 4 * (index & 1)
