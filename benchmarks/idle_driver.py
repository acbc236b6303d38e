"""A Triton driver for sm_90 that launches nothing. All of Triton's Python code runs on it."""

import types

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher


class IdleDriver:
    launcher_cls = CudaLauncher

    def __init__(self, on_launch):
        self.utils = types.SimpleNamespace(
            launch=on_launch,
            load_binary=lambda *args: ("module", hash(args[1]), 0, 0, 1024),
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": 1 << 17},
        )

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def activate(on_launch=lambda *args: None):
    """``on_launch`` gets what the driver's C function would."""
    driver = IdleDriver(on_launch)
    names = ["PyKernelArg", "ARG_CONSTEXPR", "ARG_KERNEL", "ARG_TUPLE"]
    stand_ins = [types.SimpleNamespace, 0, 1, 2]  # Otherwise they come with the C code.
    vars(triton.backends.nvidia.driver).update(zip(names, stand_ins, strict=True))
    driver.utils.build_signature_metadata = tuple
    triton.runtime.driver.set_active(driver)
