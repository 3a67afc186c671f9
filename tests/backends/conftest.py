import pytest

from tensact.backends.cpu.generator import code_cache, machine_code

PROCESSORS = {
    "AVX2 or Arm": (8, 8, machine_code.CONVERTS_FLOAT16),
    "AVX-512": (16, 16, machine_code.CONVERTS_FLOAT16),
    "no float16": (8, 8, False),
}


@pytest.fixture(params=PROCESSORS)
def processor(request, monkeypatch):
    """Code is written as for that processor, and LLVM fits it to this one."""
    names = "FLOAT_LANES", "FLOAT_TOTALS", "CONVERTS_FLOAT16"
    for name, value in zip(names, PROCESSORS[request.param], strict=True):
        monkeypatch.setattr(machine_code, name, value)
    monkeypatch.setattr(code_cache, "compiled", {})
