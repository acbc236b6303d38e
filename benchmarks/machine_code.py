"""The Triton kernel's registers and instructions, read from its machine code. It needs no GPU."""

import pathlib
import re
import subprocess
import tempfile
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from shardscope_hooks.kernels import cuda_programs as programs

ELEMENT_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8 e5m2": 1, "fp8 e4m3": 1}
"""In the order of the kernel's encodings."""


class MachineCode(NamedTuple):
    registers: int
    spilled_bytes: int
    instructions: float
    """For each element, in the shortest loop that has the most 16-byte loads."""
    loads_in_loop: int


def compiled(dtype, architecture, checksum=False, moments=False, histogram=False):
    constants = {
        "ENCODING": list(ELEMENT_BYTES).index(dtype),
        "CHECKSUM": checksum,
        "MOMENTS": moments,
        "HISTOGRAM": histogram,
    }
    names = programs.measure.arg_names
    signature = {name: "constexpr" if name in constants else "i64" for name in names}
    source = triton.compiler.ASTSource(programs.measure, signature, constants)
    target = GPUTarget("cuda", architecture, 32)
    return triton.compile(source, target, programs.options(checksum, moments, histogram))


def inspect(dtype, architecture=90, **variant):
    tools = pathlib.Path(triton.__file__).parent / "backends/nvidia/bin"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled(dtype, architecture, **variant).asm["cubin"])
        file.flush()
        usage = subprocess.check_output([tools / "cuobjdump", "-res-usage", file.name], text=True)
        listing = subprocess.check_output([tools / "nvdisasm", "-c", file.name], text=True)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    loop = max(loops(listing), key=lambda loop: (wide_loads(loop), -len(loop)))
    elements = wide_loads(loop) * 16 // ELEMENT_BYTES[dtype]
    return MachineCode(registers, spilled, len(loop) / elements, wide_loads(loop))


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


def wide_loads(loop):
    return sum(bool(re.search(r"LDG\S*\.128", instruction)) for instruction in loop)


def main():
    print("\n| For sm_90 | Registers | Instructions an element |\n|---|---|---|")
    variants = [(dtype, None) for dtype in ELEMENT_BYTES]
    variants += [("bf16", extra) for extra in ("checksum", "moments", "histogram")]
    for dtype, extra in variants:
        code = inspect(dtype, **({extra: True} if extra else {}))
        name = f"{dtype}, with {extra}" if extra else dtype
        print(f"| {name} | {code.registers} | {code.instructions:.1f} |")


if __name__ == "__main__":
    main()
