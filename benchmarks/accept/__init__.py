"""The parts of `make accept-gpu`. Each also runs alone, as a module."""
