"""Sets up the Triton compiler's interpreter, which runs the GPU kernels on a CPU."""

import pytest

from remask.runtimes.kernels import triton_kernels


def import_interpreted_kernels():
    """Triton chooses between its compiler and its interpreter once, when kernels are imported."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        triton_kernels()
    _patch_the_language_once_a_launch()
    _sum_products_in_fp64()


def _sum_products_in_fp64():
    """BLAS orders its sums by the operands' shapes, which a GPU's matrix instruction does not."""
    from triton.runtime import interpreter

    def dot(self, a, b, total, *options):
        product = (a.data.astype("float64") @ b.data.astype("float64")).astype(total.data.dtype)
        return interpreter.TensorHandle(product + total.data, total.dtype.scalar)

    interpreter.InterpreterBuilder.create_dot = dot


def _patch_the_language_once_a_launch():
    """The interpreter does so at every call inside a kernel, which takes a third of its time."""
    from triton.runtime import interpreter

    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def launch_anew(*args, **options):
        scopes.clear()
        return launch(*args, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_anew
