"""The words that tell a job's function its sizes and strides. Strides count bytes."""

from collections.abc import Callable
from typing import Any, NamedTuple

# The most outputs in one item of a product whose outputs are contiguous.
MAX_BAND = 1024
# The longest row of weights that is kept in float32, for further rows of x.
MAX_KEPT = 8192
# The longest vector that a job's code uses, on any processor.
MAX_LANES = 16


class ProductGeometry(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    # The outputs in one item, and the items in one matrix.
    band: int
    bands: int
    x_batch: int
    x_row: int
    w_batch: int
    w_output: int
    w_input: int
    out_batch: int
    out_row: int
    out_output: int
    bias_output: int
    scale_output: int


class AttentionGeometry(NamedTuple):
    # The heads of k, the heads of q for each, and the items for each.
    groups: int
    group_heads: int
    tiles: int
    queries: int
    keys: int
    is_causal: int
    scale_bits: int
    q_batch: int
    q_head: int
    q_row: int
    k_batch: int
    k_head: int
    k_row: int
    v_batch: int
    v_head: int
    v_row: int
    out_batch: int
    out_head: int
    out_row: int
    lengths_batch: int


def read_geometry(kind: Any, next_word: Callable[[], object]) -> Any:
    """In generated code, with a word that is read at run time in place of each integer."""
    return kind(*(next_word() for _ in kind.__annotations__))
