"""A decoder of Llama's design, in plain PyTorch, with a static key-value cache."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Sizes(NamedTuple):
    """The defaults are those of Llama 3.1 8B."""

    layers: int = 32
    width: int = 4096
    hidden: int = 14336
    heads: int = 32
    key_heads: int = 8
    vocabulary: int = 128256

    @property
    def head(self) -> int:
        return self.width // self.heads


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


class Block(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.head, self.heads = sizes.head, [sizes.heads, sizes.key_heads, sizes.key_heads]
        self.attention_norm, self.mlp_norm = nn.RMSNorm(sizes.width, 1e-5), nn.RMSNorm(sizes.width, 1e-5)
        self.qkv = nn.Linear(sizes.width, sum(self.heads) * sizes.head, bias=False)
        self.out = nn.Linear(sizes.width, sizes.width, bias=False)
        self.gate, self.up = (nn.Linear(sizes.width, sizes.hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(sizes.hidden, sizes.width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, cache: list[Tensor] | None) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.head)).transpose(1, 2).split(self.heads, 1)
        q, k, mask = rotated(q, cos, sin), rotated(k, cos, sin), None
        if cache:
            k, v = (old.index_copy_(2, positions, new) for old, new in zip(cache, (k, v), strict=True))
            mask = torch.arange(k.shape[2], device=x.device) <= positions[:, None]
        attended = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Decoder(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes, self.embedding = sizes, nn.Embedding(sizes.vocabulary, sizes.width)
        self.blocks = nn.ModuleList(Block(sizes) for _ in range(sizes.layers))
        self.norm, self.head = nn.RMSNorm(sizes.width, 1e-5), nn.Linear(sizes.width, sizes.vocabulary, bias=False)

    def caches(self, batch: int, length: int) -> list[list[Tensor]]:
        shape = batch, self.sizes.key_heads, length, self.sizes.head
        return [[self.norm.weight.new_zeros(shape) for _ in "kv"] for _ in self.blocks]

    def states(self, tokens: Tensor, positions: Tensor, caches: list[list[Tensor]] | None = None) -> Tensor:
        x, head = self.embedding(tokens), self.sizes.head
        angles = positions[:, None] * 500_000.0 ** -(torch.arange(head, device=x.device) % (head // 2) * (2 / head))
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for number, block in enumerate(self.blocks):
            x = block(x, cos, sin, positions, caches and caches[number])
        return x

    def forward(self, tokens: Tensor, positions: Tensor, caches: list[list[Tensor]] | None = None) -> Tensor:
        """The logits that follow the last token."""
        return self.head(self.norm(self.states(tokens, positions, caches)[:, -1]))


def random_decoder(sizes: Sizes, device: str = "cuda") -> Decoder:
    """In bf16, without ever being in fp32. The same sizes give the same weights."""
    with torch.device("meta"):
        model = Decoder(sizes).bfloat16()
    torch.manual_seed(0)
    for module in model.to_empty(device=device).modules():
        if isinstance(module, nn.Linear | nn.RMSNorm | nn.Embedding):
            module.reset_parameters()
    return model


def random_prompt(sizes: Sizes, batch: int, length: int, device: torch.device | str = "cuda") -> tuple[Tensor, Tensor]:
    """Tokens and their positions."""
    return torch.randint(sizes.vocabulary, (batch, length), device=device), torch.arange(length, device=device)
