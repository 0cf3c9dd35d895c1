"""Triton: the two Python-backend models, and the launcher that `remask serve` uses."""
