"""top_k, convolution and pooling against the quickest NumPy or SciPy form, on one thread."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from harness import Figure, listing, medians, require
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage, signal

import tensact as ta

ROUNDS = 7
TARGET = 1.15
Forms = dict[str, Callable[[], Any]]

torch: Any = importlib.import_module("torch") if importlib.util.find_spec("torch") else None


def _noise(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _figure(
    work: str, ours: Callable[[], ta.Tensor], forms: Forms, pytorch: Callable[[], Any]
) -> Figure:
    due = ours().get()
    for name, form in forms.items():
        require(np.allclose(np.reshape(form(), due.shape), due, atol=2e-3), f"{name} differs")
    # Each side keeps its result where it made it, and shows the last element.
    contenders: Forms = {"Tensact": lambda: ours()[(-1,) * due.ndim].get()}
    for name, form in (forms | ({"PyTorch": lambda: pytorch().numpy()} if torch else {})).items():
        contenders[name] = partial(lambda form: form().flat[-1], form)
    times = medians(contenders, lambda last: abs(last - due.flat[-1]) < 2e-3, ROUNDS)
    best = min(forms, key=times.__getitem__)
    shown = {name: times[name] for name in ("Tensact", best, "PyTorch") if name in times}
    return Figure(work, listing(shown), times["Tensact"] / times[best], "≤", TARGET)


def _spelled(shape: tuple[int, ...]) -> str:
    return " × ".join(f"{n:,}" for n in shape)


def _top_k(s: ta.Session, x: Any, k: int) -> Figure:
    def partitioned() -> Any:
        best = np.argpartition(x, -k)[..., -k:]
        order = np.argsort(np.take_along_axis(x, best, -1))[..., ::-1]
        return np.take_along_axis(x, np.take_along_axis(best, order, -1), -1)

    tensor = s.tensor(x)
    return _figure(
        f"top_k, {k:,} of {_spelled(x.shape)} {x.dtype}",
        lambda: s.top_k(tensor, k).values,
        {"argpartition": partitioned},
        lambda: torch.from_numpy(x).topk(k).values,
    )


def _windows(x: Any, window: tuple[int, ...], stride: int, padding: int, fill: float) -> Any:
    if padding:
        x = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * len(window), constant_values=fill)
    every = sliding_window_view(x, window, tuple(range(2, x.ndim)))  # type: ignore[call-overload]
    return every[(slice(None), slice(None), *[slice(None, None, stride)] * len(window))]


def _conv(s: ta.Session, x: Any, w: Any, stride: int = 1, padding: int = 0) -> Figure:
    rank, groups = x.ndim - 2, x.shape[1] // w.shape[1]
    windows = partial(_windows, x, w.shape[2:], stride, padding, 0)
    summed = [1, *range(-rank, 0)]
    forms: Forms = {
        "tensordot": lambda: np.moveaxis(np.tensordot(w, windows(), (summed, summed)), 0, 1)
    }
    if groups > 1:
        forms = {"einsum": lambda: np.einsum("nchwij,cij->nchw", windows(), w[:, 0], optimize=True)}
    elif w[0, 0].size == 1:
        forms["matmul"] = lambda: w[:, :, 0, 0] @ x.reshape(*x.shape[:2], -1)
    elif w.shape[:2] == (1, 1):
        forms = {"oaconvolve": lambda: signal.oaconvolve(x[0, 0], np.flip(w[0, 0]), "same")}
        forms["fftconvolve"] = lambda: signal.fftconvolve(x[0, 0], np.flip(w[0, 0]), "same")
        if w.size < 50:
            forms["ndimage"] = lambda: ndimage.correlate(x[0, 0], w[0, 0], mode="constant")
        if rank == 1:
            forms["np.correlate"] = lambda: np.correlate(x[0, 0], w[0, 0], "same")
    options: Any = {"stride": stride, "padding": padding, "groups": groups}
    operands = s.tensor(x), s.tensor(w)
    return _figure(
        f"conv, {_spelled(x.shape)} by {_spelled(w.shape)}, stride {stride}",
        lambda: s.conv(*operands, **options),
        forms,
        lambda: getattr(torch, f"conv{rank}d")(torch.from_numpy(x), torch.from_numpy(w), **options),
    )


def _pool(s: ta.Session, name: str, x: Any, size: int, stride: int, padding: int = 0) -> Figure:
    reduce: Any = np.max if name == "max_pool" else np.mean
    fill = -np.inf if name == "max_pool" else 0
    forms: Forms = {}
    if stride == 1:
        run = ndimage.maximum_filter if name == "max_pool" else ndimage.uniform_filter
        forms["ndimage"] = lambda: run(x, (1, 1, size, size), mode="constant", cval=fill)
    else:
        forms["windows"] = lambda: reduce(_windows(x, (size, size), stride, padding, fill), (4, 5))
    if stride == size:
        tiles = x.reshape(*x.shape[:2], -1, size, x.shape[3] // size, size)
        forms["reshape"] = lambda: reduce(tiles, (3, 5))
        forms["reshape twice"] = lambda: reduce(reduce(tiles, 3), 4)
    tensor = s.tensor(x)
    return _figure(
        f"{name}, {_spelled(x.shape)}, window {size}, stride {stride}",
        lambda: getattr(s, name)(tensor, size, stride=stride, padding=padding),
        forms,
        lambda: getattr(torch.nn.functional, f"{name}2d")(
            torch.from_numpy(x), size, stride, padding
        ),
    )


def figures() -> Iterator[Figure]:
    if torch:
        torch.set_num_threads(1)
    with ta.Runtime(blas_threads=1) as rt:
        s = rt.spawn("cpu").session(threads=1)
        for shape, k in [
            ((1 << 22,), 10),
            ((1 << 20,), 100_000),
            ((1024, 1024), 10),
            ((65536, 16), 2),
        ]:
            yield _top_k(s, _noise(*shape), k)
        yield _top_k(s, (_noise(32, 50_000) * 2).astype(np.int64), 50)
        maps, image, sound = _noise(8, 64, 56, 56), _noise(1, 1, 1024, 1024), _noise(1, 1, 1 << 20)
        yield _conv(s, maps, _noise(64, 64, 3, 3), 1, 1)
        yield _conv(s, _noise(8, 3, 224, 224), _noise(64, 3, 7, 7), 2, 3)
        yield _conv(s, _noise(84, 256, 7, 7), _noise(256, 256, 3, 3), 1, 1)
        yield _conv(s, maps, _noise(128, 64, 1, 1))
        yield _conv(s, maps, _noise(64, 1, 3, 3), 1, 1)
        for size in (3, 15):
            yield _conv(s, image, _noise(1, 1, size, size), 1, size // 2)
        for size in (9, 255):
            yield _conv(s, sound, _noise(1, 1, size), 1, size // 2)
        yield _pool(s, "max_pool", maps, 2, 2)
        yield _pool(s, "max_pool", maps, 3, 2, 1)
        yield _pool(s, "avg_pool", maps, 2, 2)
        yield _pool(s, "avg_pool", _noise(32, 2048, 7, 7), 7, 7)
        yield _pool(s, "avg_pool", image, 16, 16)
        yield _pool(s, "avg_pool", image, 15, 1, 7)
