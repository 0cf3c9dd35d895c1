"""The models: one file each, with its config and its forward pass. This finds them all."""

from functools import cache
from importlib import import_module
from inspect import isabstract
from pkgutil import iter_modules

from remask.models.architecture import Architecture
from remask.models.families import Family


@cache
def models() -> dict[str, type[Architecture]]:
    """By `name`."""
    modules = (import_module(f"{__name__}.{each.name}") for each in iter_modules(__path__))
    members = (each for module in modules for each in vars(module).values())
    classes = (each for each in members if isinstance(each, type) and not isabstract(each))
    return {each.name: each for each in classes if issubclass(each, Architecture)}


def causal_layouts() -> dict[str, tuple[type[Architecture], Family]]:
    """Each causal checkpoint's model and its row of tensor names, by `model_type`."""
    return {
        model_type: (model, layout)
        for model in models().values()
        for model_type, layout in vars(model).get("layouts", {}).items()
    }
