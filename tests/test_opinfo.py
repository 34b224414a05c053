"""Torch's own samples of every op that the tracer has: each gives torch's result, or is refused by name.

By default a few calls of each op are evaluated through torch, and a handful run as kernels. THOROUGH=all makes every
call in every dtype, both ways. THOROUGH=50 does too, but draws only 50 of each op for the kernels. `-rP` shows counts.
"""

import collections
import dataclasses
import functools
import itertools
import os
import random
import re
from collections.abc import Callable

import pytest
import torch
from functorch.compile import aot_function, nop
from hypothesis import settings
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

import fuser
from fuser.compiling.aten import DECOMPOSITIONS
from fuser.compiling.backend import compile_graph
from fuser.ir.dtypes import DTYPES
from fuser.tracing.table import RULES, functions_named
from tests.helpers import in_float64

# The import freezes torch's backend flags and loads a hypothesis profile. Other tests must not feel either.
with torch.backends.__allow_nonbracketed_mutation():
    profile = settings.get_current_profile_name()
    from torch.testing._internal.common_methods_invocations import op_db

    settings.load_profile(profile)

THOROUGH = os.environ.get("THOROUGH")
TESTED_DTYPES = DTYPES if THOROUGH else (torch.float32, torch.bfloat16, torch.int64, torch.bool)

LIMITS = (
    r"a matmul needs two operands of one floating-point dtype, but got .*int",
    r"pow of integers needs a Python int",
    r"(norm|normalize) supports the orders 1, 2, inf and -inf|the matrix norm of order",
    r"pad supports the mode 'constant'",
    r"round_? is not supported with the arguments \(Symbolic, decimals=\)",
    r"the einsum term .* repeats a letter",
    r"dropout is random",
    r"to its own dtype cannot set `memory_format`",
    r"cannot write .* into .*\[0\]\): the shapes must be equal",
    r"is updated in place, so its elements must not share memory",
    r"has dtype complex|is not supported with the arguments \(.*complex",
    # These take a shape or a position from values that are only known at run time.
    r"arange decides a shape|repeat_interleave needs an int|must be made of ints, slices",
    r"narrow is not supported with the arguments \(Symbolic, int, Symbolic",
)
"""The only reasons to refuse a call that torch takes, so that no op can pass by refusing its samples."""

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), *([pytest.mark.timeout(0)] if THOROUGH else [])]


def short_name(op):
    return re.sub(r"^(nn\.functional|special|linalg)\.", "", op.name)


def is_traced(op):
    """Some OpInfos wrap their function in a lambda, so their name counts too."""
    return any(x in RULES for x in (op.op, op.method_variant, op.inplace_variant, *functions_named(short_name(op))))


OPS = collections.defaultdict(list)
for op in filter(is_traced, op_db):
    OPS[op.name].append(op)


def tensors_in(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def copied(tree, device):
    """The same arguments on `device`, in memory of their own. Strides, offsets and overlaps are kept."""
    memories = {}

    def copy(x):
        if isinstance(x, str | torch.device) and str(x).startswith(("cpu", "cuda")):  # With a GPU, samples name both.
            return device
        if not isinstance(x, torch.Tensor):
            return x
        storage = x.untyped_storage()
        if storage not in memories:
            memories[storage] = x.new_empty(0, dtype=torch.uint8).set_(storage).to(device, copy=True).untyped_storage()
        return x.new_empty(0, device=device).set_(memories[storage], x.storage_offset(), x.shape, x.stride())

    return tree_map(copy, tree)


@dataclasses.dataclass
class Call:
    """Its floats are arguments of the fusion if `passes_floats`, and otherwise fixed in it.

    Either way of making it gives the results, and the tensor arguments as they are afterwards.
    """

    op: object
    function: Callable
    args: tuple
    kwargs: dict
    passes_floats: bool = False

    def __str__(self):
        shown = tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}", (self.args, self.kwargs))
        return f"{self.op.full_name} as {self.function.__name__}{shown}, passes_floats={self.passes_floats}"

    def in_torch(self, convert=lambda x: x):
        args, kwargs = convert(copied((self.args, self.kwargs), "cpu"))
        try:
            results = self.function(*args, **kwargs)
        except NotImplementedError:  # An alias may lack a dtype that its op has.
            if self.function not in [alias.op for alias in self.op.aliases]:
                raise
            results = self.op(*args, **kwargs)
        return tree_leaves(results), tensors_in((args, kwargs))

    def in_fuser(self, device):
        leaves, structure = tree_flatten(copied((self.args, self.kwargs), device))
        kinds = (torch.Tensor, float) if self.passes_floats else torch.Tensor

        @fuser.jit
        def call(x, anchor):
            args, kwargs = tree_unflatten([x.get(i, leaf) for i, leaf in enumerate(leaves)], structure)
            return self.function(*args, **kwargs)

        # A factory takes no tensor, and a fusion needs one to know its device.
        results = call({i: x for i, x in enumerate(leaves) if isinstance(x, kinds)}, torch.empty(0, device=device))
        return tree_leaves(results), tensors_in(leaves)


def calls_of(op, sample, every_spelling=True):
    """The function and its in-place form, and then the methods, aliases and operators, which build the same nodes."""
    args, kwargs, is_tensor = (sample.input, *sample.args), sample.kwargs, isinstance(sample.input, torch.Tensor)
    if op.name.startswith("__") and not is_tensor:  # A number cannot be a method's `self`.
        return
    others = [op.inplace_variant] if is_tensor else []
    if every_spelling:
        others += [alias.op for alias in op.aliases]
        others += [f for x in (op, *op.aliases) for f in (x.method_variant, x.inplace_variant) if is_tensor]
    functions = [op.op, *(f for f in others if f in RULES)]
    if every_spelling and is_tensor and not kwargs:
        functions += filter(None, (op.operator_variant, op.inplace_operator_variant))
    yield from (Call(op, function, args, kwargs) for function in dict.fromkeys(functions))
    if any(isinstance(x, float) for x in tree_leaves((args, kwargs))):
        yield Call(op, op.op, args, kwargs, passes_floats=True)


def samples(op, dtype):
    """Reference inputs add odd strides, NaN and extreme values. OpInfo's own methods walk the stack, which is slow."""
    generate = (THOROUGH and op.reference_inputs_func) or op.sample_inputs_func
    return generate(op, "cpu", dtype, False) if op.supports_dtype(dtype, "cpu") else ()


def sample_calls(name, count, every_spelling):
    """A seeded draw of `count` calls, or all of them."""
    calls = [
        call
        for op in OPS[name]
        for dtype in TESTED_DTYPES
        for sample in samples(op, dtype)
        for call in calls_of(op, sample, every_spelling)
    ]
    return random.Random(name).sample(calls, count) if count and count < len(calls) else calls


def error_calls(name):
    """Only fixed floats can be checked against a range, since the tracer does not see the others."""
    errors = [(op, error) for op in OPS[name] if op.error_inputs_func for error in op.error_inputs_func(op, "cpu")]
    return [call for op, error in errors for call in calls_of(op, error.sample_input) if not call.passes_floats]


def sharing(results, arguments):
    """Which results are views of which arguments."""
    return [[x.untyped_storage() is y.untyped_storage() for y in arguments] for x in results if x.numel()]


def is_undefined(call, dtype):
    """Where torch's result is arbitrary: in empty tensors, and casts of floats that no integer of `dtype` holds."""
    if call.op.name not in ("byte", "char", "short", "int", "long") or not (x := call.args[0]).is_floating_point():
        return torch.tensor("empty" in call.op.name)
    limits = torch.iinfo(torch.int64 if dtype == torch.uint8 else dtype)  # Torch gets to uint8 by way of int64.
    return ~((limits.min <= x.double().trunc()) & (x.double() < limits.max + 1.0))


def assert_matches(call, ours, theirs):
    """Each element is close to torch's, or else to the one that torch gives in float64."""
    assert sharing(*ours) == sharing(*theirs)
    for index, (result, eager) in enumerate(zip(tree_leaves(ours), tree_leaves(theirs), strict=True)):
        assert (result.shape, result.dtype) == (eager.shape, eager.dtype)
        if index < len(ours[0]):
            result = result.cpu().where(~is_undefined(call, eager.dtype), eager)
        tolerances = {"rtol": 1e-12, "atol": 1e-12} if eager.dtype == torch.float64 else {}
        assert_close = functools.partial(torch.testing.assert_close, result.cpu(), equal_nan=True, **tolerances)
        try:
            assert_close(eager)
        except AssertionError:
            exact = tree_leaves(call.in_torch(in_float64))[index].to(eager.dtype)
            wide = result.cpu().double()
            is_nearer = (wide == exact) | ((wide - exact).abs() < (wide - eager).abs())
            assert_close(torch.where(is_nearer, exact, eager))


def outcome(call, device):
    """Whether fuser matches torch, refuses what torch takes, or rejects what torch does. Anything else raises."""
    try:
        theirs = call.in_torch()
    except Exception as error:
        theirs = error
    try:
        ours = call.in_fuser(device)
    except fuser.FuserError as error:
        if not isinstance(theirs, Exception):
            assert any(re.search(limit, str(error)) for limit in LIMITS), f"torch takes this, but: {error}"
            return "refused"
        names = short_name(call.op), call.function.__name__, "`x["
        assert any(name.strip("_") in str(error) for name in names), f"this names no op or argument: {error}"
        return "rejected"
    except TypeError:  # Torch parses the arguments before the tracer sees them.
        if not isinstance(theirs, TypeError):
            raise
        return "rejected"
    assert not isinstance(theirs, Exception), f"fuser gives a result, but torch raises {theirs!r}"
    assert_matches(call, ours, theirs)
    return "matched"


def check_all(calls, device):
    counts, failures = collections.Counter(), []
    for call in calls:
        try:
            counts[outcome(call, device)] += 1
        except Exception as error:
            error.add_note(str(call))
            failures.append(error)
    print("counts:", dict(counts))
    if failures:
        raise ExceptionGroup(f"{len(failures)} of {len(calls)} calls failed", failures[:5])
    return counts


def test_the_ops_are_found():
    assert {"add", "einsum", "mT", "nn.functional.layer_norm", "linalg.vector_norm", "zero_"} <= OPS.keys()


@pytest.mark.parametrize("name", OPS)
def test_through_torch(name):
    calls = sample_calls(name, None if THOROUGH else 40, every_spelling=True)
    assert check_all(calls + error_calls(name), "cpu")["matched"]


@pytest.mark.parametrize("name", OPS if THOROUGH else random.Random(0).sample(sorted(OPS), 10))
def test_through_kernels(device, name):
    check_all(sample_calls(name, None if THOROUGH == "all" else int(THOROUGH or 2), every_spelling=False), device)


def through_aten(op, sample, compiler):
    """The results and gradients of a sample's ATen graphs."""
    leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    tensors = {
        i: x.detach().clone().requires_grad_(x.requires_grad) for i, x in enumerate(leaves) if torch.is_tensor(x)
    }

    def call(given):
        args, kwargs = tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)], structure)
        return tensors_in(op(*args, **kwargs))

    torch.manual_seed(0)
    results = aot_function(call, compiler, decompositions=DECOMPOSITIONS, keep_inference_input_mutations=True)(tensors)
    if losses := [(x * torch.randn(x.shape)).real.sum() for x in results if x.requires_grad]:
        sum(losses).backward()
    return results, tensors, [x.grad for x in tensors.values()]


@pytest.mark.parametrize(
    "op",
    [op for op in op_db if "empty" not in op.name and (THOROUGH or op.name.startswith("nn.functional"))],
    ids=lambda op: op.full_name,
)
def test_through_the_backend(op):
    """Any op may decompose into ones that fuser has. ATen's signatures are not always those of torch's functions."""
    if not op.supports_dtype(torch.float32, "cpu"):
        pytest.skip("it takes no float32")
    found = op.sample_inputs_func(op, "cpu", torch.float32, op.supports_autograd)
    for sample in list(itertools.islice(found, 60))[:: -1 if THOROUGH else -60]:
        try:
            expected = through_aten(op, sample, nop)
        except Exception as error:
            pytest.skip(f"torch cannot trace it: {type(error).__name__}")
        torch.testing.assert_close(
            through_aten(op, sample, compile_graph), expected, rtol=1e-3, atol=1e-3, equal_nan=True
        )
