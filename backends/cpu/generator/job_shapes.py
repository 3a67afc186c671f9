"""The words that tell a job's function its sizes and strides. Strides count bytes."""

from typing import NamedTuple

# The most outputs in one item of a product whose outputs are contiguous.
MAX_BAND = 1024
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
