"""Our own kernels for a CPU, in C. They are compiled for the machine on first use."""
