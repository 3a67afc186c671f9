"""What the back ends need from the process: threads, BLAS, forks and files."""
