"""A tensor's values as text for a notebook, which must neither block nor download all of them."""

from typing import Any

import numpy as np

from tensact.sender import ref_of, sender_of
from tensact.tensors.errors import TensactError
from tensact.tensors.layout import Layout
from tensact.tensors.spec import MAX_RANK
from tensact.tensors.storage import layout_of, new_view, storage_of

_PATIENCE_SECONDS = 0.5


def values_as_text(tensor: Any, timeout: float | None) -> str:
    """As `str` of a NumPy array. Of a long axis, only the ends that NumPy shows are fetched."""
    options = np.get_printoptions()
    if tensor.size <= options["threshold"]:
        return str(tensor.get(timeout)[()])
    end = options["edgeitems"] + 1  # One more than is shown, so that NumPy puts in its dots.
    shape, strides, offset = layout_of(ref_of(tensor))
    axes: list[tuple[int, int]] = []
    for n, stride in zip(shape, strides, strict=True):
        axes += [(2, (n - end) * stride), (end, stride)] if n > 2 * end else [(n, stride)]
    lengths, steps = zip(*axes, strict=True)
    if len(axes) <= MAX_RANK:
        ends = new_view(storage_of(ref_of(tensor)), Layout(lengths, steps, offset))
        values = sender_of(tensor).handle(ends).get(timeout)
        values = values.reshape([min(n, 2 * end) for n in shape])
    else:
        values = tensor.get(timeout)
    return np.array2string(values, threshold=0)


def for_notebook(tensor: Any) -> str:
    try:
        body = values_as_text(tensor, _PATIENCE_SECONDS)
    except TimeoutError:
        body = "Not ready yet."
    except TensactError as error:
        body = f"{type(error).__name__}: {error}"
    return f"{tensor!r}\n{body}"
