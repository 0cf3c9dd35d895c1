"""Reads what users depend on from the installed Remask and a running server, as plain data.

`python -m tests.released.surface FILE` records it for a release.
"""

import argparse
import ast
import dataclasses
import importlib
import inspect
import json
import os
import re
import sys
import tempfile
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

import remask.engine
import remask_export
from remask.cli import make_parser
from remask_client import Client, Request
from tests.servers import serving

PACKAGES = ("remask", "remask_client", "remask_export", "remask_build")
PROTOCOLS = ("__enter__", "__exit__", "__aenter__", "__aexit__")
SETTING = r"REMASK_[A-Z_]*[A-Z]"


def read_surface(server, engine):
    with httpx.Client(timeout=60, trust_env=False) as http, Client(server.url("grpc")) as client:
        return {
            "python": python_names(engine),
            "commands": commands(),
            "settings": settings(server),
            "tensors": tensors(http, server),
            "routes": routes(http, server),
            "describe": {"Engine": sorted(engine.describe()), "Client": sorted(client.describe())},
            "metrics": metrics(http, server),
        }


def python_names(engine):
    exported = {
        f"{package.__name__}.{name}": getattr(package, name)
        for package in map(importlib.import_module, PACKAGES)
        for name in package.__all__
    }
    for name in ("Engine", "Limits", "Mailbox"):
        exported[f"remask.engine.{name}"] = getattr(remask.engine, name)
    found = {}
    for name, value in exported.items():
        found[name] = signature(value)
        if inspect.isclass(value):
            found[name]["bases"] = [
                base.__name__ for base in value.__mro__[1:] if is_public(base, exported)
            ]
            found |= {f"{name}.{member}": facts for member, facts in members(value).items()}
    found["remask_export.FAMILIES"]["items"] = [family.name for family in remask_export.FAMILIES]
    found["remask_export.PRECISIONS"]["items"] = list(remask_export.PRECISIONS)
    for name in ("bundle", "limits", "codec"):
        if hasattr(engine, name):
            found[f"remask.Engine.{name}"] = found[f"remask.engine.Engine.{name}"] = {}
    return found | job(engine)


def job(engine):
    """Callers only get one from `Engine.submit`. Its other members belong to the loop."""
    submitted = engine.submit(Request(prompt="Hi", max_tokens=1))
    submitted.mailbox.take(wait=True)
    if not isinstance(submitted, remask.engine.Job):
        return {}
    names = [name for name in ("mailbox", "cancel", "ended") if hasattr(submitted, name)]
    return {f"remask.engine.Job.{name}": signature(getattr(submitted, name)) for name in names}


def is_public(base, exported):
    return base.__module__ == "builtins" or any(base is value for value in exported.values())


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("remask")]
    names = {name for base in ours for name in vars(base)}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    public = sorted(name for name in names if not name.startswith("_") or name in PROTOCOLS)
    return {name: signature(getattr(cls, name, None)) for name in public}


def signature(value):
    if not callable(value):
        return {}
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:  # an exception with the built-in constructor
        return {}
    arguments = {}
    for position, each in enumerate(p for p in parameters if p.name != "self"):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            arguments["*" if each.kind is each.VAR_POSITIONAL else "**"] = {}
            continue
        facts = arguments[each.name] = {"required": each.default is each.empty}
        if each.kind is not each.KEYWORD_ONLY:
            facts["position"] = position
        if each.kind is not each.POSITIONAL_ONLY:
            facts["keyword"] = True
        if each.default is not each.empty:
            facts["default"] = "a function" if callable(each.default) else repr(each.default)
    is_async = inspect.iscoroutinefunction(value) or inspect.isasyncgenfunction(value)
    return {"async": is_async, "arguments": arguments}


def commands():
    root = make_parser()
    (subparsers,) = (a for a in root._actions if isinstance(a, argparse._SubParsersAction))
    parsers = {"remask": root} | {f"remask {name}": p for name, p in subparsers.choices.items()}
    return {name: flags(parser) for name, parser in parsers.items()}


def flags(parser):
    found = {}
    positionals = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        facts = {"required": action.required, "nargs": action.nargs}
        if action.choices:
            facts["choices"] = list(action.choices)
        if isinstance(action, argparse._AppendAction):
            facts["repeats"] = True
        if isinstance(action.default, str | int | float) and action.default != argparse.SUPPRESS:
            facts["default"] = action.default
        names = action.option_strings or [f"argument {positionals.index(action)}"]
        if not action.option_strings:
            facts["name"] = action.metavar or action.dest
        found |= dict.fromkeys(names, facts)
    return found


def settings(server):
    """Those that the code names, those that reach Triton, and those that Compose takes."""
    folders = [Path(importlib.import_module(name).__file__).parent for name in PACKAGES]
    texts = {
        node.value
        for folder in folders
        for path in folder.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }
    triton = next(child for child in server.children() if "tritonserver" in child.name())
    texts |= {name for name, value in triton.environ().items() if os.environ.get(name) != value}
    compose = "".join(p.read_text() for p in folders[0].parent.glob("docker-compose*.yml"))
    return {
        "remask": sorted(text for text in texts if re.fullmatch(SETTING, text)),
        "compose": sorted(set(re.findall(rf"\$\{{({SETTING})", compose))),
    }


def tensors(http, server):
    found = {}
    for model in ("generator", "generator_unary"):
        config = http.get(f"{server.url('http')}/v2/models/{model}/config").json()
        found[model] = {"decoupled": config.get("model_transaction_policy", {}).get("decoupled")}
        for side in ("input", "output"):
            found[f"{model} {side}s"] = {
                each["name"]: {
                    "type": f"{each['data_type']} {each['dims']}",
                    "required": side == "input" and not each["optional"],
                }
                for each in config[side]
            }
    return found


def routes(http, server):
    found = {}
    for path, methods in http.get(f"{server.gateway}/openapi.json").json()["paths"].items():
        for method, operation in methods.items():
            content = operation.get("requestBody", {}).get("content", {})
            schema = content.get("application/json", {}).get("schema", {})
            found[f"{method.upper()} {path}"] = {
                name: {"required": name in schema.get("required", ()), "takes": takes(field)}
                for name, field in schema.get("properties", {}).items()
            }
    for path in ("/", "/metrics", "/openapi.json"):  # the schema leaves these out
        if http.get(server.gateway + path).is_success:
            found[f"GET {path}"] = {}
    return found


def takes(schema):
    """The JSON types and the words that a field accepts."""
    if "anyOf" in schema:
        return sorted({each for option in schema["anyOf"] for each in takes(option)})
    if schema.get("type") == "array":
        return [f"array of {each}" for each in takes(schema["items"])]
    return schema.get("enum") or [schema.get("type", "anything")]


def metrics(http, server):
    found = {}
    for source, url in (("triton", server.url("metrics")), ("gateway", server.gateway)):
        for family in text_string_to_metric_families(http.get(f"{url}/metrics").text):
            if family.name.startswith("remask_") and not family.name.endswith("_created"):
                found[f"{source} {family.name}"] = {
                    "type": family.type,
                    "samples": sorted({sample.name for sample in family.samples}),
                    "labels": sorted({name for sample in family.samples for name in sample.labels}),
                }
    return found


def to_json(value, depth=0):
    """An entry a line, and so an argument or a flag a line."""
    if not isinstance(value, dict) or (depth > 1 and dict not in map(type, value.values())):
        return json.dumps(value)
    lines = [f"{' ' * depth} {json.dumps(k)}: {to_json(v, depth + 1)}" for k, v in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{' ' * depth}}}"


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(Path(folder)) as running,
        remask.Engine.load() as loaded,
    ):
        Path(sys.argv[1]).write_text(to_json(read_surface(running, loaded)) + "\n")
