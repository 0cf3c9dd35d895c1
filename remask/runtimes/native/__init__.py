"""The operators in C, for a CPU. They are compiled for the machine on first use."""
