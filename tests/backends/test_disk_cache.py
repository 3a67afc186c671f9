"""Whatever becomes of the compiler's cache, a loop gives its result, and the cache heals."""

import errno
import runpy
import shutil
import tempfile

import numba
import pytest
from fresh_process import run_program

SOURCE = """
from tensact.backends.cpu.jit import compiled

@compiled()
def loop(x):
    return x + 0x12345678
"""
CONSTANT = 0x12345678


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def hits(tmp_path, cache):
    """Runs the loop on two types as a new process would, and counts those that came from disk."""
    path = tmp_path / "loops.py"
    path.write_text(SOURCE)

    def run():
        loop = runpy.run_path(str(path), run_name=__name__)["loop"]
        assert (loop(1), loop(0.5)) == (CONSTANT + 1, CONSTANT + 0.5)
        return sum(loop.stats.cache_hits.values())

    return run


DAMAGE = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "garbage": lambda content: content[::-1],
    "zeroed": lambda content: bytes(len(content)),
    "changed machine code": lambda content: content.replace(b"\x78\x56\x34\x12", b"\0\0\0\1"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_files_are_replaced(cache, hits, damage):
    assert hits() == 0
    damaged = 0
    for path in cache.rglob("*.nb?"):
        content = path.read_bytes()
        path.write_bytes(DAMAGE[damage](content))
        damaged += path.read_bytes() != content
    if not damaged:
        pytest.skip("this processor does not keep the constant in one piece")
    assert [hits(), hits()] == [2 - damaged, 2]


def test_one_signatures_code_is_never_run_for_another(cache, hits):
    hits()
    shutil.copy(*cache.rglob("*.nbc"))
    assert [hits(), hits()] == [1, 2]


def test_files_that_cannot_be_opened(cache, hits):
    hits()
    for path in list(cache.rglob("*.nb?")):
        path.unlink()
        path.mkdir()
    assert hits() == 0


def test_no_folder_can_be_written(hits, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)  # How Numba tries a folder.
    assert [hits(), hits()] == [0, 0]


def test_a_full_disk(tmp_path):
    pytest.importorskip("resource")
    source = """
        import resource, numpy as np, tensact as ta
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        print(ta.CpuBackend().with_backend_session(lambda s: s.norm_squared(np.ones(1 << 18))))
    """
    environment = {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    assert run_program(source, **environment) == ["262144.0"]
