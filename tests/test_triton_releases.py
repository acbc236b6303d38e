"""Both kernels compile for NVIDIA and AMD. `make test-triton` also runs this on older Tritons."""

import pytest
import torch

triton = pytest.importorskip("triton")

pytestmark = pytest.mark.parametrize("target", ["sm_90", "gfx942"])


@pytest.fixture(autouse=True)
def _without_rocms_linker(monkeypatch, tmp_path):
    """Before 3.5, Triton leaves the last step, from assembly to a library, to ROCm's own linker."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 5):
        backend = triton.backends.backends["amd"].compiler
        monkeypatch.setattr(backend, "hash", lambda self: "without a linker")
        monkeypatch.setattr(backend, "make_hsaco", staticmethod(lambda *args: b"not linked"))


def assert_has_machine_code(kernel, target):
    if target == "gfx942":
        assert "s_endpgm" in kernel.asm["amdgcn"]
    else:
        assert kernel.asm["cubin"].startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("dtype", "variant"),
    [
        ("fp32", {}),
        ("bf16", {"checksum": True}),
        ("fp16", {"checksum": True, "moments": True, "histogram": True}),
        ("fp8 e5m2", {"moments": True}),
        ("fp8 e4m3", {"histogram": True}),
    ],
)
def test_the_main_kernel_compiles(target, dtype, variant):
    import machine_code

    assert_has_machine_code(machine_code.compiled(dtype, target, **variant), target)


@pytest.mark.parametrize(
    ("dtype", "width", "extras"),
    [
        (torch.bfloat16, 128, ()),
        (torch.float16, 192, ("cap", "documents", "mask", "sinks")),
        (torch.float32, 8, ("bias",)),
    ],
)
def test_the_attention_kernel_compiles(target, dtype, width, extras):
    import machine_code

    kernel, _ = machine_code.compiled_attention(dtype, target, width, extras)
    assert_has_machine_code(kernel, target)
