"""The default cost table: medians of `calibrate()` on an AMD EPYC, CPython 3.11, NumPy 2.4."""

from tensact.tensors.costs import CostTable, Price

MEASURED_COSTS = CostTable(
    {
        ("complex128", "add"): Price(348, 57.5, 861, 1.4),
        ("complex128", "axpby"): Price(1297, 145.5, 3708, 0.0),
        ("complex128", "convert"): Price(258, 19.1, 558, 34.2),
        ("complex128", "full"): Price(184, 0.8, 606, 1.0),
        ("complex128", "get_element"): Price(129, 0.0, 641, 0.0),
        ("complex128", "matmul"): Price(2294, 206.0, 1731, 9.5),
        ("complex128", "set_element"): Price(55, 0.0, 273, 0.0),
        ("complex128", "sum"): Price(268, 35.8, 1625, 0.4),
        ("complex128", "vdot"): Price(500, 115.5, 1203, 0.4),
        ("float32", "add"): Price(796, 86.5, 817, 0.5),
        ("float32", "axpby"): Price(2237, 190.0, 3882, 0.0),
        ("float32", "convert"): Price(256, 12.7, 561, 29.0),
        ("float32", "full"): Price(187, 1.0, 595, 0.2),
        ("float32", "get_element"): Price(116, 0.0, 633, 0.0),
        ("float32", "matmul"): Price(2729, 141.1, 1716, 3.7),
        ("float32", "set_element"): Price(59, 0.0, 280, 0.0),
        ("float32", "sum"): Price(592, 5.3, 1534, 0.0),
        ("float32", "vdot"): Price(596, 39.5, 2097, 1.2),
        ("float64", "add"): Price(347, 42.5, 832, 0.5),
        ("float64", "axpby"): Price(1125, 115.3, 3575, 0.0),
        ("float64", "convert"): Price(257, 12.6, 562, 28.3),
        ("float64", "full"): Price(159, 0.9, 503, 0.2),
        ("float64", "get_element"): Price(124, 0.0, 643, 0.0),
        ("float64", "matmul"): Price(2286, 158.0, 1742, 4.0),
        ("float64", "set_element"): Price(60, 0.0, 275, 0.0),
        ("float64", "sum"): Price(275, 5.2, 1625, 0.1),
        ("float64", "vdot"): Price(371, 36.0, 1184, 0.1),
        ("int64", "add"): Price(836, 123.1, 810, 0.2),
        ("int64", "convert"): Price(239, 6.4, 566, 26.3),
        ("int64", "full"): Price(186, 1.0, 601, 0.3),
        ("int64", "get_element"): Price(126, 0.0, 709, 0.0),
        ("int64", "matmul"): Price(2713, 177.5, 1712, 1.7),
        ("int64", "set_element"): Price(59, 0.0, 290, 0.0),
        ("int64", "sum"): Price(701, 6.5, 1595, 0.2),
    }
)
