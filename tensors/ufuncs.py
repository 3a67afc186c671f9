"""The NumPy ufuncs that are an op of another name, for tensors and traced values alike."""

RENAMED = {"absolute": "abs", "conjugate": "conj", "power": "pow"}
# These take bool operands only.
BITWISE = {
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "logical_xor",
    "invert": "logical_not",
}
