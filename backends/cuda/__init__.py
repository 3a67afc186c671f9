"""The CUDA back end. CuPy is imported only once a CUDA device is asked for."""
