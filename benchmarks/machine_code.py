"""The Triton kernels' registers and instructions, read from their machine code. It needs no GPU."""

import pathlib
import re
import subprocess
import tempfile
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

import idle_driver
from shardscope_hooks.attention import edits, fused
from shardscope_hooks.attention.logits import CAUSAL, Attention, Products
from shardscope_hooks.kernels import attention_program, cuda_attention
from shardscope_hooks.kernels import cuda_programs as programs

ELEMENT_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8 e5m2": 1, "fp8 e4m3": 1}
"""In the order of the kernel's encodings."""
TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class MachineCode(NamedTuple):
    registers: int
    spilled_bytes: int
    instructions: float
    """For each element, in the shortest loop that has the most 16-byte loads."""
    loads_in_loop: int


class AttentionCode(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int
    instructions: float
    """For each logit, in the shortest loop that uses the tensor cores."""
    stores_in_loops: int
    """Stores to the GPU's memory, in any loop."""
    narrow_loads_in_loops: int
    """Loads of one or two bytes."""


def compiled(dtype, target, checksum=False, moments=False, histogram=False):
    """Compile the main kernel as a launch would, through the JIT."""
    idle_driver.activate(target=TARGETS[target])
    constants = (list(ELEMENT_BYTES).index(dtype), checksum, moments, histogram)
    options = programs.options(checksum, moments, histogram)
    return programs.measure.run(*[0] * 18, *constants, **options, grid=(1,), warmup=True)


def compiled_attention(dtype, target, width=128, extras=()):
    """Compile the attention kernel for a causal call. Returns it, and the logits of one tile."""
    idle_driver.activate(target=TARGETS[target])
    queries = torch.empty(1, 256, 4, width, dtype=dtype).transpose(1, 2)
    documents, mask = torch.zeros(1, 256, dtype=torch.int32), torch.zeros(256, 256)
    known = {
        "cap": edits.SoftCap(50.0),
        "documents": edits.Documents(documents, documents),
        "mask": edits.Mask(mask.bool()),
        "bias": edits.Mask(mask.to(dtype)),
    }
    changes = [edit for name, edit in known.items() if name in extras]
    sinks = torch.zeros(4) if "sinks" in extras else None
    call = fused.as_fused(Attention(Products(queries, queries[:, :2]), changes, CAUSAL, sinks))
    outputs = torch.empty(2, 1, 4, 256)
    _, arguments, constants, options = cuda_attention.launch_for(call, (), *outputs)
    run = attention_program.reduce_logits.run
    kernel = run(*arguments, **constants, **options, grid=(1,), warmup=True)
    return kernel, constants["QUERIES"] * constants["KEYS"]


def disassemble(kernel):
    """A kernel's registers, its spilled bytes, and its loops."""
    tools = pathlib.Path(triton.__file__).parent / "backends/nvidia/bin"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([tools / "cuobjdump", "-res-usage", file.name], text=True)
        listing = subprocess.check_output([tools / "nvdisasm", "-c", file.name], text=True)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return registers, spilled, list(loops(listing))


def inspect(dtype, target="sm_90", **variant):
    registers, spilled, all_loops = disassemble(compiled(dtype, target, **variant))
    loop = max(all_loops, key=lambda loop: (wide_loads(loop), -len(loop)))
    elements = wide_loads(loop) * 16 // ELEMENT_BYTES[dtype]
    return MachineCode(registers, spilled, len(loop) / elements, wide_loads(loop))


def inspect_attention(dtype, target="sm_90", **variant):
    kernel, logits = compiled_attention(dtype, target, **variant)
    registers, spilled, all_loops = disassemble(kernel)
    loop = min((loop for loop in all_loops if count(r"H\w?MMA", loop)), key=len)
    per_logit = len(loop) * 32 * kernel.metadata.num_warps / logits
    stores = sum(count(r"\bSTG", loop) for loop in all_loops)
    narrow = sum(count(r"LDG\S*\.U(8|16)", loop) for loop in all_loops)
    return AttentionCode(registers, spilled, kernel.metadata.shared, per_logit, stores, narrow)


def loops(listing):
    """The instructions from each label to a later branch back to it."""
    instructions, labels = [], {}
    for line in listing.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(instructions)
        elif instruction := re.match(r"\s*/\*[0-9a-f]+\*/\s+(.*);", line):
            instructions.append(instruction[1])
            branch = re.search(r"BRA.*(\.L_x_\d+)", instruction[1])
            if branch and branch[1] in labels:
                yield instructions[labels[branch[1]] :]


def count(pattern, loop):
    return sum(bool(re.search(pattern, instruction)) for instruction in loop)


def wide_loads(loop):
    return count(r"LDG\S*\.128", loop)


def main():
    print("\n| For sm_90 | Registers | Instructions an element |\n|---|---|---|")
    variants = [(dtype, None) for dtype in ELEMENT_BYTES]
    variants += [("bf16", extra) for extra in ("checksum", "moments", "histogram")]
    for dtype, extra in variants:
        code = inspect(dtype, **({extra: True} if extra else {}))
        name = f"{dtype}, with {extra}" if extra else dtype
        print(f"| {name} | {code.registers} | {code.instructions:.1f} |")

    print("\n| Causal attention in bf16, for sm_90 | Registers | Spilled bytes", end="")
    print(" | Shared memory | Instructions a logit |\n|---|---|---|---|---|")
    variants = [(width, ()) for width in (64, 128, 256)]
    variants += [(128, [extra]) for extra in ("documents", "mask", "bias", "cap")]
    for width, extras in variants:
        code = inspect_attention(torch.bfloat16, width=width, extras=extras)
        name = ", with ".join([f"Width {width}", *extras])
        print(
            f"| {name} | {code.registers} | {code.spilled_bytes} | {code.shared_bytes >> 10} kB"
            f" | {code.instructions:.1f} |"
        )


if __name__ == "__main__":
    main()
