"""What a composite may ask about a value of a user's back end, which need not describe itself."""

from typing import Any

from tensact.tensors.spec import Shape


def shape_of(s: Any, x: Any) -> Shape:
    return tuple(x.shape if hasattr(x, "shape") else s.download(x).shape)
