"""A Triton driver that launches nothing. All of Triton's Python code runs on it."""

import types

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher

SM_90 = GPUTarget("cuda", 90, 32)


class IdleDriver:
    launcher_cls = CudaLauncher

    def __init__(self, on_launch, target):
        self.target = target
        self.utils = types.SimpleNamespace(
            launch=on_launch,
            load_binary=lambda *args: ("module", hash(args[1]), 0, 0, 1024),
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": 1 << 17},
        )

    def get_current_device(self):
        return 0 if self.target == SM_90 else str(self.target)  # Triton keeps kernels by device.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target


def activate(on_launch=lambda *args: None, target=SM_90):
    """``on_launch`` gets what the driver's C function would."""
    driver = IdleDriver(on_launch, target)
    names = ["PyKernelArg", "ARG_CONSTEXPR", "ARG_KERNEL", "ARG_TUPLE"]
    stand_ins = [types.SimpleNamespace, 0, 1, 2]  # Otherwise they come with the C code.
    vars(triton.backends.nvidia.driver).update(zip(names, stand_ins, strict=True))
    driver.utils.build_signature_metadata = tuple
    triton.runtime.driver.set_active(driver)
