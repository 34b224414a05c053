"""Wraps a few lines of PTX in a kernel, and runs it on CPU tensors, either in the simulator or by way of a GPU."""

import struct
from typing import NamedTuple

import torch

from fuser import simulator
from fuser.codegen.boundary import Geometry, TensorMap
from fuser.codegen.ptxas import assemble

TEMPLATE = """
.version 8.7
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 smem[];
{module}
.visible .entry test({parameters}) {directives}
{{
    .reg .pred %p<8>;
    .reg .b16 %h<8>;
    .reg .b32 %r<160>, tid, gid, lane, warp, rank, base;
    .reg .b64 %rd<16>;
    mov.u32 tid, %tid.x;
    mov.u32 %r0, %ctaid.x;
    mov.u32 %r1, %ntid.x;
    mad.lo.u32 gid, %r0, %r1, tid;
    and.b32 lane, tid, 31;
    shr.u32 warp, tid, 5;
    mov.u32 rank, %cluster_ctarank;
    mov.u32 base, smem;
    {prologue}
    {body}
    ret;
}}
"""

TMA_LOAD = "cp.async.bulk.tensor.{}d.shared::cluster.global.mbarrier::complete_tx::bytes"
TMA_STORE = "cp.async.bulk.tensor.{}d.global.shared::cta.bulk_group"


class Map(NamedTuple):
    """A tensor map argument. `box` runs outermost first, like the tensor's own axes."""

    tensor: torch.Tensor
    box: tuple[int, ...]
    swizzle: int = 0

    def record(self, address):
        size = self.tensor.element_size()
        strides = tuple(stride * size for stride in self.tensor.stride()[-2::-1])
        return TensorMap(address, size, tuple(self.tensor.shape[::-1]), strides, self.box[::-1], self.swizzle)


def wait(barrier, parity):
    return f"{{ .reg .pred p; W: mbarrier.try_wait.parity.shared::cta.b64 p, [{barrier}], {parity}; @!p bra W; }}"


def initialize(*barriers):
    """Thread 0 of each block sets up these (address, count) pairs, and the cluster synchronizes. Sets %p0 there."""
    each = "".join(f"@%p0 mbarrier.init.shared::cta.b64 [{address}], {count};" for address, count in barriers)
    return f"""setp.eq.u32 %p0, tid, 0; {each} fence.mbarrier_init.release.cluster;
        barrier.cluster.arrive; barrier.cluster.wait;"""


def registers(first, count):
    return "{" + ", ".join(f"%r{first + i}" for i in range(count)) + "}"


def load_row(name, first, count):
    return "".join(f"ld.global.b32 %r{first + i}, [{name}_row+{4 * i}];" for i in range(count))


def store_row(name, first, count):
    return "".join(f"st.global.b32 [{name}_row+{4 * i}], %r{first + i};" for i in range(count))


def copy_shared(name, size, threads, to_shared):
    """The block copies `size` bytes between the start of a tensor and the start of shared memory."""
    source, target = ("global.b32 word, [far]", "shared.b32 [near], word")
    if not to_shared:
        source, target = ("shared.b32 word, [near]", "global.b32 [far], word")
    return f"""{{ .reg .b32 at, near, word; .reg .b64 far; .reg .pred p;
        shl.b32 at, tid, 2;
        NEXT: setp.ge.u32 p, at, {size}; @p bra DONE;
        add.u32 near, base, at; cvt.u64.u32 far, at; add.u64 far, far, {name};
        ld.{source}; st.{target};
        add.u32 at, at, {4 * threads}; bra NEXT;
        DONE: bar.sync 0; }}"""


def swizzled(image, span):
    """Bytes as shared memory holds them: in each 128-byte line, chunk c moves to c XOR the line's low bits."""
    lines = image.contiguous().view(torch.uint8).reshape(-1, 8, 16)
    result = torch.empty_like(lines)
    for number, line in enumerate(lines):
        result[number, torch.arange(8) ^ number % max(span // 16, 1)] = line
    return result.flatten()


def source(body, arguments, cluster=1, module=""):
    """Each argument is in a register of its own name. For a tensor `x`, `x_row` points at its row `gid`."""
    parameters, prologue = [], []
    for name, argument in arguments.items():
        prologue.append(f".reg .b64 {name}, {name}_row;")
        if isinstance(argument, Map):
            parameters.append(f".param .align 64 .b8 {name}_param[128]")
            prologue.append(f"mov.u64 {name}, {name}_param; cvta.param.u64 {name}, {name};")
        else:
            parameters.append(f".param .u64 {name}_param")
            prologue.append(f"ld.param.u64 {name}, [{name}_param]; cvta.to.global.u64 {name}, {name};")
            prologue.append(f"mad.wide.u32 {name}_row, gid, {argument.stride(0) * argument.element_size()}, {name};")
    directives = f".reqnctapercluster {cluster}, 1, 1" if cluster > 1 else ""
    return TEMPLATE.format(
        module=module, parameters=", ".join(parameters), directives=directives, prologue="\n".join(prologue), body=body
    )


def launch(body, *, on_gpu, threads=32, blocks=1, shared=0, cluster=1, module="", check=True, **arguments):
    ptx = source(body, arguments, cluster, module)
    binary = assemble(ptx, "sm_90a") if check else None
    geometry = Geometry(blocks if isinstance(blocks, tuple) else (blocks, 1, 1), (threads, 1, 1), shared)
    tensors = [each.tensor if isinstance(each, Map) else each for each in arguments.values()]
    hosts = [torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()) for tensor in tensors]
    copies = {host.data_ptr(): host.cuda() if on_gpu else host for host in hosts}
    parameters = []
    for argument, tensor, host in zip(arguments.values(), tensors, hosts, strict=True):
        address = copies[host.data_ptr()].data_ptr() + tensor.data_ptr() - host.data_ptr()
        parameters.append(argument.record(address) if isinstance(argument, Map) else struct.pack("Q", address))
    if on_gpu:
        from fuser.runtime.driver import Function

        function = Function(binary.cubin, binary.entry, geometry, torch.cuda.current_device())
        function.bind(parameters, torch.cuda.current_stream().cuda_stream)()
        torch.cuda.synchronize()
        for host in hosts:
            host.copy_(copies[host.data_ptr()])
    else:
        simulator.run(ptx, geometry, parameters, [range(h.data_ptr(), h.data_ptr() + len(h)) for h in hosts])
