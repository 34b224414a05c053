"""Tensor parallelism, in two real processes that talk over gloo."""

import copy
import datetime

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fuser
from fuser import ArgumentError, Int8, UInt4
from fuser.encoded import Encoded
from tests.nn.models import RECIPES, assert_near, refused


def block(*recipe, hidden=256, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, 32))
    fuser.nn.quantize_(model, *recipe)
    return model


def with_gradients(model, x):
    x = x.clone().requires_grad_()
    (y := model(x)).sum().backward()
    return y.detach(), x.grad, model[-1].bias.grad


def on_each_rank(rank, folder):
    from torch.distributed.tensor import DeviceMesh, Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=60))
    mesh, plan = DeviceMesh.from_group(dist.group.WORLD, "cpu"), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    x = torch.randn(2, 3, 64, generator=torch.Generator().manual_seed(0))

    for weights, activations in RECIPES.values():
        # Only groups of activations are quantized alike whether or not the row is shared.
        recipe = weights, activations and fuser.FP8()
        expected = with_gradients(block(*recipe), x)
        for source, seed in ((0, rank), (None, 0)):  # Rank 0 sends its weights, or each rank cuts its own.
            model = parallelize_module(block(*recipe, seed=seed), mesh, plan, src_data_rank=source)
            shards = [model[i].weight._local_tensor for i in (0, 2)]
            assert [(isinstance(w, Encoded), w.shape) for w in shards] == [(True, (128, 64)), (True, (32, 128))]
            y, gradient, bias_gradient = with_gradients(model, x)
            torch.testing.assert_close((y, gradient, bias_gradient.full_tensor()), expected)
    with torch.inference_mode():
        assert_near(model(x), expected[0])
    assert isinstance(model.half()[0].weight._local_tensor, Encoded)
    with pytest.raises(ArgumentError, match=r"`0\.weight` cannot be saved: it is a DTensor"):
        fuser.nn.save(model, folder / "model.safetensors")

    head = block(fuser.NVFP4(), hidden=33, seed=0)[0]
    uneven = parallelize_module(copy.deepcopy(head), mesh, ColwiseParallel(output_layouts=Replicate()))
    assert uneven.weight._local_tensor.codes.dtype == torch.uint8
    torch.testing.assert_close(uneven(x), head(x))

    w8a8 = block(Int8(), Int8())
    torch.testing.assert_close(parallelize_module(copy.deepcopy(w8a8), mesh, plan)(x), w8a8(x), rtol=0, atol=0.01)

    layer = block(UInt4(128), hidden=1728)[2]
    with refused(layer, "1728 columns .* among 2 ranks: each must get a multiple of 128", ArgumentError):
        parallelize_module(layer, mesh, RowwiseParallel())

    layer = block(UInt4(32))[0]
    parts = layer.weight.parts | {"column_order": torch.randperm(64)}
    layer.weight = nn.Parameter(layer.weight.encoding.wrap(parts), requires_grad=False)
    with refused(layer, "`g_idx`", ArgumentError):
        parallelize_module(layer, mesh, RowwiseParallel())
    expected = layer(x).chunk(2, -1)[rank]
    torch.testing.assert_close(parallelize_module(layer, mesh, ColwiseParallel())(x), expected)
    dist.destroy_process_group()


def test_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(on_each_rank, (tmp_path,), nprocs=2)
