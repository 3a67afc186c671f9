"""The loop language, which kernels and fusion write and the back ends compile."""
