"""JAX's `lax`, in a process of its own, because its threads would upset tests that fork."""

import functools
import os
import pickle
import subprocess
import sys
from contextlib import contextmanager

import numpy as np

ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_X64": "1",
    "XLA_FLAGS": "--xla_backend_optimization_level=0",
}


@contextmanager
def running():
    """Gives ask(name, *arguments) for the functions below. Each answer is computed once."""
    command, pipe = [sys.executable, __file__], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | ENVIRONMENT) as child:

        @functools.cache
        def answer(request):
            child.stdin.write(request)
            child.stdin.flush()
            reply = pickle.load(child.stdout)
            assert isinstance(reply, np.ndarray), reply
            return reply

        yield lambda *request: answer(pickle.dumps(request))


def _vectors_last(indices, vector_axis, batching):
    """JAX has no index_vector_dim."""
    moved = indices[..., None] if vector_axis == indices.ndim else indices
    return np.moveaxis(moved, vector_axis, -1), tuple(a - (a > vector_axis) for a in batching)


def gather(lax, x, indices, numbers, sizes):
    inside, dropped, addressed, vector_axis, batching, index_batching = numbers
    indices, index_batching = _vectors_last(indices, vector_axis, index_batching)
    numbers = lax.GatherDimensionNumbers(inside, dropped, addressed, batching, index_batching)
    return lax.gather(x, indices, numbers, sizes, mode="clip")


def scatter_add(lax, x, indices, updates, numbers):
    inside, dropped, addressed, vector_axis, batching, index_batching = numbers
    indices, index_batching = _vectors_last(indices, vector_axis, index_batching)
    numbers = lax.ScatterDimensionNumbers(inside, dropped, addressed, batching, index_batching)
    # XLA drops a window that sticks out, and StableHLO only those elements of it. A margin as
    # wide as any window makes the two agree.
    margin = max(x.shape, default=0)
    margins = [margin * (axis in addressed) for axis in range(x.ndim)]
    wider = np.pad(x, [(n, n) for n in margins])
    result = np.asarray(lax.scatter_add(wider, indices + margin, updates, numbers, mode="drop"))
    return result[tuple(slice(n, n + length) for n, length in zip(margins, x.shape, strict=True))]


def dot_general(lax, x, y, numbers):
    return lax.dot_general(x, y, numbers)


def pad(lax, x, value, low, high, interior):
    return lax.pad(x, value, list(zip(low, high, interior, strict=True)))


def dynamic_slice(lax, x, starts, sizes):
    starts = [np.array(start) for start in starts]  # JAX refuses a negative Python integer.
    return lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)


def dynamic_update_slice(lax, x, update, starts):
    starts = [np.array(start) for start in starts]
    return lax.dynamic_update_slice(x, update, starts, allow_negative_indices=False)


def _serve():
    from jax import lax

    while sys.stdin.buffer.peek(1):
        name, *arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = np.array(globals()[name](lax, *arguments))
        except Exception as error:
            reply = f"{name}: {error!r}"
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
