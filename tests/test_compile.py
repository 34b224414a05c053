"""`torch.compile(backend="fuser")`, and fuser's own functions inside any compiled graph."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuser
from benchmarks.decoder import Decoder, Sizes, random_prompt
from fuser.compiling import regions
from tests.helpers import assert_same_bits, randn, small_integers

SMALL = Sizes(layers=2, width=64, hidden=96, heads=2, key_heads=1, vocabulary=48)
BACKENDS = ["fuser", "aot_eager", "inductor"]


@pytest.fixture(autouse=True)
def forgetful():
    yield
    torch.compiler.reset()


@pytest.fixture
def left_to_torch(monkeypatch):
    """The names of the ops, views aside, that the backend's graphs still have."""
    names, fuse = set(), regions.fuse_regions

    def spy(graph):
        fuse(graph)
        ops = (x.target for x in graph.nodes if isinstance(x.target, torch._ops.OpOverload) and not regions.is_view(x))
        names.update(op.overloadpacket.__name__ for op in ops)

    monkeypatch.setattr("fuser.compiling.backend.fuse_regions", spy)
    return names


def compiled(function, backend="fuser", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def compiling_once(cases):
    """Only the first case may set off a compilation."""
    first, *rest = cases
    yield first
    with torch.compiler.set_stance("fail_on_recompile"):
        yield from rest


def assert_near(result, expected, tolerance=0.02):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert (result.double() - expected.double()).norm() <= tolerance * expected.double().norm()


def prompt(device, batch=2, length=9):
    return random_prompt(SMALL, batch, length, device)


def others(names):
    return {name for name in names if "attention" not in name and "embedding" not in name}


@torch.no_grad()
def test_a_decoder_fills_its_caches_in_place(device, left_to_torch):
    model = Decoder(SMALL).to(device, torch.bfloat16)
    fused, caches, expected = compiled(model), model.caches(2, 16), model.caches(2, 16)
    tokens, positions = prompt(device)
    for step in (slice(0, 8), slice(8, 9)):
        args = tokens[:, step], positions[step]
        assert_near(fused(*args, caches), model(*args, expected))
    assert_near(torch.stack(caches[1]), torch.stack(expected[1]))
    assert "index_copy_" in left_to_torch
    assert not left_to_torch & {"mm", "mul", "add", "cat", "copy_", "index_copy"}


def test_a_training_step(device, left_to_torch):
    model, args = Decoder(SMALL._replace(layers=1)).to(device, torch.bfloat16), prompt(device)
    gradients = [
        torch.autograd.grad(x(*args).square().sum(), list(model.parameters())) for x in (compiled(model), model)
    ]
    for result, expected in zip(*gradients, strict=True):
        assert_near(result, expected, 0.04)
    assert not others(left_to_torch)


def test_dynamic_shapes_compile_once():
    model = Decoder(SMALL._replace(layers=1))
    fused = compiled(model, dynamic=True)
    for batch, length in compiling_once([(3, 5), (4, 11), (7, 6)]):
        args = prompt("cpu", batch, length)
        (result, expected) = (torch.autograd.grad(x(*args).sum(), model.blocks[0].qkv.weight) for x in (fused, model))
        assert_near(result[0], expected[0], 1e-4)


@torch.no_grad()
def test_layers_share_their_regions():
    counts = []
    for layers in (3, 6):
        regions._jitted.cache_clear()
        compiled(Decoder(SMALL._replace(layers=layers)))(*prompt("cpu"))
        counts.append(regions._jitted.cache_info().currsize)
    assert counts[0] == counts[1]


@torch.no_grad()
def test_a_growing_cache_needs_no_new_plans(monkeypatch):
    def step(x, w, cache):
        cache = torch.cat([cache, (x @ w + cache.shape[0]).cos()])
        return ((x @ cache.T).softmax(-1) @ cache @ w).relu(), cache

    fused, x, w, cache = compiled(step), torch.randn(1, 8), torch.randn(8, 8), torch.randn(2, 8)
    for number in range(5):
        if number == 2:
            monkeypatch.setattr("fuser.jitted.trace", lambda *_: pytest.fail("a region was traced again"))
        expected, (x, cache) = step(x, w, cache), fused(x, w, cache)
        torch.testing.assert_close((x, cache), expected)


MODELS = {
    "convolutions": lambda: (
        nn.Sequential(
            nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 4, 1), nn.BatchNorm2d(4), nn.ReLU()
        ),
        torch.randn(2, 3, 8, 8).to(memory_format=torch.channels_last),
    ),
    "encoder": lambda: (nn.TransformerEncoderLayer(32, 4, 48, 0.25, "gelu", batch_first=True), torch.randn(2, 5, 32)),
    "mlp": lambda: (nn.Sequential(nn.Linear(8, 16), nn.GLU(), nn.Tanh(), nn.LogSoftmax(-1)), torch.randn(3, 4, 8)),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("training", [False, True])
def test_other_models_match_eager(name, training):
    model, x = MODELS[name]()
    found = []
    for own, wrap in ((copy.deepcopy(model), lambda x: x), (model, compiled)):
        torch.manual_seed(1)
        with torch.set_grad_enabled(training):
            y = wrap(own.train(training))(x)
        gradients = torch.autograd.grad(y.square().sum(), list(own.parameters())) if training else ()
        found.append((y, gradients, list(own.buffers())))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert found[0][0].stride() == found[1][0].stride()


def test_writes_to_arguments_keep_their_order():
    def step(x, cache, at):
        before = cache * 2
        new = cache.index_copy(0, at, x)
        cache.copy_(new)
        x.add_(1)
        return before, new, x.sum()

    args = torch.randn(2, 4), torch.randn(5, 4), torch.tensor([3, 1])
    own = copy.deepcopy(args)
    results = compiled(step)(*own)
    torch.testing.assert_close((results, own), (step(*args), args))
    assert results[1].data_ptr() != own[1].data_ptr()


@pytest.mark.parametrize("training", [False, True])
def test_equal_results_and_random_numbers_stay_apart(training):
    def function(x):
        draws = [torch.empty_like(x).exponential_() for _ in range(2)]
        return x * 2, (x * 2)[0], x * 2, x * (draws[0] - draws[1])

    *equal, difference = compiled(function)(torch.ones(64, requires_grad=training))
    assert len({x.data_ptr() for x in equal}) == 3
    assert difference.all()


def test_sizes_that_depend_on_data_stay_with_torch():
    def function(x):
        return (x[x > 0] * 2).sum() + x.exp()

    x = torch.randn(4, 6)
    torch.testing.assert_close(compiled(function)(x), function(x))


@fuser.jit
def gated(x, w, scale, flip=False):
    gate, up = F.linear(x, w).chunk(2, -1)
    return F.silu(up if flip else gate) * up * scale


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_jitted_function_with_dynamic_sizes(device, backend):
    def function(x, w):
        return gated(x.relu(), w, 0.5, flip=True) + 1

    fused, w = compiled(function, backend, dynamic=True), randn(device, 32, 16)
    for rows in compiling_once([20, 24]):
        x = randn(device, 3, rows, 16)
        assert_near(fused(x, w), function(x, w))


@pytest.mark.parametrize("backend", BACKENDS[:2])
def test_gradients_views_updates_and_autocast(backend):
    @fuser.jit
    def inner(x, w, total):
        total += 1
        y = x @ w
        return y, y.T[1:], x[0], None

    def function(x, w, total):
        with torch.autocast("cpu"):
            y, view, row, _ = inner(x, w, total)
        return y, view.sum() + row.sum()

    found = []
    for each in (function, compiled(function, backend)):
        torch.manual_seed(0)
        x, w, total = torch.randn(4, 8, requires_grad=True), torch.randn(8, 6, requires_grad=True), torch.zeros(3)
        y, loss = each(x, w, total)
        found.append((y, total, torch.autograd.grad(loss, (x, w))))
    torch.testing.assert_close(*found, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("backend", BACKENDS)
def test_ops_and_encoded_tensors(device, backend):
    def function(x, q, codes, sparse):
        packed = fuser.quantize(x, fuser.FP8())
        return (
            fuser.ops.gemm_w8a8(codes, codes, alpha=0.5),
            fuser.ops.nvfp4_linear(x, q.codes, q.scale, q.tensor_scale),
            fuser.ops.compress_sm90(sparse, 64),
            F.linear(x, q),
            packed,
        )

    x, codes = randn(device, 24, 256), small_integers(device, 24, 64, dtype=torch.int8)
    args = x, fuser.quantize(randn(device, 32, 256), fuser.NVFP4()), codes, x * (torch.arange(256, device=device) % 2)
    assert_same_bits(compiled(function, backend)(*args), function(*args))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("weights", "activations"),
    [(fuser.NVFP4(), None), (fuser.FP8((1, -1)), fuser.FP8((1, -1))), (fuser.Sparse24(), None)],
    ids=repr,
)
@torch.no_grad()
def test_quantized_models_take_any_length(backend, weights, activations):
    model = Decoder(SMALL._replace(layers=1)).bfloat16()
    fuser.nn.quantize_(model, weights, activations)
    fused = compiled(model, backend, dynamic=True)
    for length in compiling_once([5, 7]):
        args = prompt("cpu", 3, length)
        assert_near(fused(*args), model(*args), 0.1 if activations else 0.02)


def test_a_change_of_format_compiles_again():
    layer, x = nn.Linear(64, 32, dtype=torch.bfloat16), torch.randn(4, 64, dtype=torch.bfloat16, requires_grad=True)
    fuser.nn.quantize_(layer, fuser.Int8())
    fused = compiled(layer)
    for layer.activations in (None, fuser.Int8(), fuser.Int8((-1, -1))):
        result, expected = fused(x), layer(x)
        assert torch.equal(result, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (result, expected)))
