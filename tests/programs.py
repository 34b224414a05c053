"""Random programs over every kind of op, as source text, so that a failure prints something that can be run.

Every value that is read again is a small integer, so neither the order of a sum nor a rounding can change a result.
"""

import contextlib
import math
import random
import re

import torch
import torch.nn.functional as F

import fuser

SIZES = 1, 2, 3, 4, 5, 7, 8, 12, 16, 24, 32, 33, 64, 128, 130, 256
DTYPES = "float16", "float16", "bfloat16", "float32", "float32", "int32"
FORMATS = (
    *(f"FP8({block})" for block in [(1, 128), (1, 16), (128, 128), (4, 8), (1, -1), (-1, 1), (-1, -1)]),
    *(f"Int8({block})" for block in [(1, -1), (-1, -1), (1, 32)]),
    *("UInt4(8)", "UInt4(128)", "MXFP4(32)", "MXFP4(256)", "NVFP4()", "NVFP4()"),
)


def settled(x):
    """A small integer again. No simple fraction lies near a step."""
    return (x * 1.2345 + 0.4321).floor().clamp(-3, 3)


def laid_out(shape, dtype, order, gaps, offset, format=None, device="cpu"):
    """Small integers with their axes in `order`, `gaps` unused elements after each axis, and NaN all around."""
    strides, step = [0] * len(shape), 1
    for axis in order:
        strides[axis], step = step, step * max(1, shape[axis]) + gaps[axis]
    dtype = getattr(torch, dtype)
    buffer = torch.full((step + 512,), math.nan if dtype.is_floating_point else 99, dtype=dtype, device=device)
    values = torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(step)) if device != "meta" else 0
    x = buffer.as_strided(shape, strides, 256 + offset).copy_(values)
    return fuser.quantize(x, eval(format, vars(fuser))) if format else x


class Program:
    """Each line is run as it is drawn, and left out if torch rejects it."""

    def __init__(self, seed, steps=8, largest=6000, sizes=SIZES, device="cpu"):
        self._draw, self._largest, self._sizes = random.Random(seed), largest, sizes
        self._device, self._recipes, self._lines = device, {}, []
        self._scope = {"torch": torch, "F": F, "fuser": fuser, "settled": settled}
        self._values, self._results, self._read_only = [], [], []
        self._dtype = self._draw.choice(DTYPES)
        self._argument(self._shape())
        kinds = [self._elementwise, self._view, self._reduction, self._norm, self._joining]
        kinds += [self._matmul, self._quantizer, self._update]
        weights = [self._draw.choice([0.1, 1, 2]) for _ in kinds]
        for kind in self._draw.choices(kinds, weights, k=self._draw.randint(1, steps)):
            with contextlib.suppress(RuntimeError, IndexError, ValueError):
                kind(name := self._pick(), self._scope[name])
        self._results += [self._values[-1], *(self._pick() for _ in range(self._draw.choice([0, 0, 1, 2])))]
        lines = [f"def program({', '.join(self._recipes)}):", *self._lines, f"return [{', '.join(self._results)}]"]
        self.source = "\n    ".join(lines)
        exec(self.source, self._scope)
        self.function = self._scope["program"]

    def arguments(self, device="cpu"):
        return [laid_out(*recipe, device) for recipe in self._recipes.values()]

    def __repr__(self):
        return "\n".join([*(f"{name} = laid_out{recipe}" for name, recipe in self._recipes.items()), self.source])

    def _shape(self):
        rank = self._draw.choice([1, 2, 2, 2, 3, 3, 4])
        while math.prod(shape := self._draw.choices(self._sizes, k=rank)) > self._largest:
            pass
        return [0 if self._draw.random() < 0.015 else n for n in shape]

    def _require_room(self, shape):
        if math.prod(shape) > 8 * self._largest or len(shape) > 5:
            raise ValueError(f"{shape} is too large")

    def _argument(self, shape, dtype=None, format=None):
        draw, name, rank = self._draw, f"a{len(self._recipes)}", len(shape)
        self._require_room(shape)
        order = draw.sample(range(rank), rank) if draw.random() < 0.2 else list(range(rank))[::-1]
        gaps = [draw.choice([1, 8]) * (draw.random() < 0.1) for _ in shape]
        recipe = tuple(shape), dtype or self._dtype, order, gaps, int(draw.random() < 0.1), format
        self._recipes[name], self._scope[name] = recipe, laid_out(*recipe, self._device)
        self._values += [] if format else [name]
        return name

    def _pick(self):
        return self._draw.choice(self._values[-self._draw.choice([1, 1, 3, 100]) :])

    def _like(self, shape, broadcasts=True):
        """A value that goes with a shape: an earlier one, perhaps rearranged, or else a new argument."""
        shape, found = tuple(shape), []
        for name in self._values:
            x = self._scope[name]
            if x.shape == shape or (broadcasts and _stretches(x.shape, shape)):
                found += [name] * 3
            elif x.numel() == math.prod(shape):
                found.append(f"{name}.mT" if x.ndim > 1 and x.mT.shape == shape else f"{name}.reshape({shape})")
            elif x.ndim == len(shape) and all(n >= own for n, own in zip(x.shape, shape, strict=True)):
                starts = [self._draw.choice([0, n - own]) for n, own in zip(x.shape, shape, strict=True)]
                found.append(f"{name}[{', '.join(f'{i}:{i + n}' for i, n in zip(starts, shape, strict=True))}]")
        if found and self._draw.random() < 0.75:
            return self._draw.choice(found)
        return self._argument([1 if broadcasts and self._draw.random() < 0.3 else n for n in shape])

    def _let(self, expression):
        name, value = f"v{len(self._lines)}", eval(expression, self._scope)
        self._require_room(value.shape)
        self._scope[name] = value
        self._lines.append(f"{name} = {expression}")
        self._values += [] if isinstance(value, fuser.QuantizedTensor) else [name]
        return name

    def _do(self, statement):
        exec(statement, self._scope)
        self._lines.append(statement)

    def _axes(self, x):
        return tuple(sorted(self._draw.sample(range(x.ndim), min(x.ndim, self._draw.choice([1, 1, 1, 2, 3])))))

    def _slices(self, x, steps):
        def window(n):
            start, stop = self._draw.choice([(0, n // 2), (n // 2, n), sorted(self._draw.choices(range(n + 1), k=2))])
            return self._draw.choice(
                [":", ":", ":", str(n // 2), *[f"{start}:{stop or n}:{self._draw.choice(steps)}"] * 3]
            )

        return ", ".join(map(window, x.shape)) or "..."

    def _elementwise(self, name, x):
        binary = ["({} + {}).clamp(-3, 3)", "({} * {}).clamp(-3, 3)", "torch.maximum({}, {})"]
        unary = ["-{}", "{}.abs()", "{}.clone()", "{}.contiguous()", f"{{}}.to(torch.{self._draw.choice(DTYPES)})"]
        unary.append(
            f"torch.where(torch.arange({x.shape[-1]}, device={{0}}.device) % 3 == 0, {{0}}, 1)" if x.ndim else "-{}"
        )
        form = self._draw.choice(binary * 3 + unary)
        self._let(form.format(*self._draw.sample([name, self._like(x.shape)], 2) if form in binary else [name]))

    def _view(self, name, x):
        draw, axis = self._draw, self._draw.randrange(x.ndim + 1)
        factor = draw.choice([n for n in (1, 2, 3, 4, 8, 16, 32) if x.numel() % n == 0])
        forms = [
            f".permute({draw.sample(range(x.ndim), x.ndim)})",
            f".reshape({draw.choice([(-1, factor), (factor, -1), (-1,)])})",
            f".unflatten({axis - 1}, {draw.choice([(-1, factor), (factor, -1)])})",
            f".flatten({axis - 1})",
            f"[{self._slices(x, [1, 1, 2, 3])}]",
            f".unsqueeze({axis})",
            f".unsqueeze({axis}).expand({(*x.shape[:axis], draw.choice([2, 3, 8]), *x.shape[axis:])})",
        ]
        view = self._scope[self._let(name + (form := draw.choice(forms)))]
        if re.search(r"expand|:\d+:[23]", form):  # Writes through these are refused.
            self._read_only.append(view.untyped_storage())

    def _reduction(self, name, x):
        axes, keepdim = self._axes(x), self._draw.random() < 0.6
        forms = [f"sum({axes}, {keepdim}).clamp(-3, 3)", f"amax({axes}, {keepdim})", f"amin({axes}, {keepdim})"]
        forms += [forms[0], f"argmax(-1, {keepdim}).remainder(3).to({name}.dtype)"]
        result = self._let(f"{name}.{self._draw.choice(forms)}")
        if self._draw.random() < 0.5 and _stretches(self._scope[result].shape, x.shape):
            self._let(f"({name} - {result}).clamp(-3, 3)")

    def _norm(self, name, x):
        axes, last = self._axes(x), tuple(x.shape[-self._draw.randint(1, 2) :])
        forms = [f"{{}}.softmax({self._draw.choice([-1, *axes])})", f"F.layer_norm({{}}, {last}, eps=0.1)"]
        forms += [f"F.rms_norm({{}}, {last}, eps=0.1)", f"{{}}.var({axes}, correction=0, keepdim=True)"]
        if x.numel():
            self._let(f"settled({self._draw.choice(forms).format(f'{name}.float()')}).to({name}.dtype)")

    def _joining(self, name, x):
        draw, axis = self._draw, self._draw.randrange(x.ndim)
        kind = draw.choice(["cat", "cat", "stack", "pad", "roll"])
        if kind == "pad":
            self._let(f"F.pad({name}, {draw.choices([0, 0, 1, 8, -1], k=2 * min(x.ndim, draw.randint(1, 2)))})")
        elif kind == "roll":
            self._let(f"{name}.roll({draw.choice([1, -3, x.shape[axis] // 2])}, {axis})")
        else:
            extents = [draw.choice([x.shape[axis], *[1, 8] * (kind == "cat")]) for _ in range(draw.randint(1, 2))]
            pieces = [name, *(self._like((*x.shape[:axis], n, *x.shape[axis + 1 :]), False) for n in extents)]
            self._let(f"torch.{kind}([{', '.join(draw.sample(pieces, len(pieces)))}], {axis - draw.randint(0, 1)})")

    def _matmul(self, name, x):
        columns = self._draw.choice([x.shape[-1], *self._sizes])
        self._require_room((*x.shape[:-1], columns))
        other = self._like((columns, x.shape[-1]), False)
        self._let(f"({name}.half() @ {other}.half().T).clamp(-3, 3)")

    def _quantizer(self, name, x):
        draw, format, dtype = self._draw, self._draw.choice(FORMATS), str(x.dtype).removeprefix("torch.")
        if not x.ndim or not x.is_floating_point():
            return
        options = ", tensor_scale=0.25" * ("tensor_scale" in eval(format, vars(fuser)).options and draw.random() < 0.5)
        if draw.random() < 0.3:
            quantized = self._argument(x.shape, dtype, format)
            if draw.random() < 0.5:
                old = self._let(f"{quantized}.dequantize().round().clamp(-3, 3).contiguous()")
                name = draw.choice([name, old])
            options += f", out={quantized}"
        # FP4 keeps the sign of a zero, which depends on the order of a sum or a maximum.
        quantized = self._let(f"fuser.quantize({name}{' + 0' * ('FP4' in format)}, fuser.{format}{options})")
        self._results += [quantized] * (draw.random() < 0.6)
        if draw.random() < 0.6:
            self._let(f"{quantized}.dequantize().round().clamp(-3, 3).contiguous()")

    def _update(self, name, x):
        name = self._draw.choice([name, self._values[0], self._argument(x.shape)])
        place = name + self._draw.choice(["", f"[{self._slices(self._scope[name], [1])}]"])
        destination = eval(place, self._scope)
        if self._scope[name].untyped_storage() not in self._read_only:
            # Torch leaves the result undefined where a source overlaps its destination.
            source = f"{self._like(destination.shape)}.clone()"
            self._do(self._draw.choice([f"{place}.copy_({source})", f"{place}.add_({source}).clamp_(-3, 3)"]))


def _stretches(small, large):
    return len(small) <= len(large) and all(n in (1, own) for n, own in zip(small[::-1], large[::-1], strict=False))
