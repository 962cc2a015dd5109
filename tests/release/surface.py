"""Describes the public surface of the kvferry that Python imports, and compares two such descriptions.

At a release, store its surface:

    PYTHONPATH=THE_RELEASE/src python -m tests.release.surface > tests/release/surface.json
"""

import ast
import dataclasses
import enum
import importlib
import inspect
import json
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import typer

import kvferry as kf
from tests.release import SITE, move
from tests.release.procmem import ProcMemBackend

MODULES = ("kvferry", "kvferry.planning", "kvferry.backends", "kvferry.testing")
NOT_BUILT_BY_USERS = ("Transfer", "Context")
PROTOCOLS = ("__enter__", "__exit__", "__await__", "__iter__", "__len__", "__getitem__")
LENT_TO_BACKENDS = {
    "reactor": ("soon", "register", "unregister", "watch", "unwatch", "chore"),
    "copier": ("start", "reach", "device"),
    "doorway": ("expect", "revoke", "enter"),
}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def describe(expected=()):
    """A flat map from each public name to its facts. `expected` names attributes to try even if `dir` lacks them."""
    surface = {}
    with live_objects() as live:
        for module in map(importlib.import_module, MODULES):
            for name in module.__all__:
                value, path = getattr(module, name), f"{module.__name__}.{name}"
                if inspect.isclass(value):
                    surface |= describe_class(path, value, live.get(name), expected)
                else:
                    surface[path] = describe_value(value)
        surface |= describe_members("kvferry.Transfer.stats", live["Transfer"].stats, expected)
        for part, names in LENT_TO_BACKENDS.items():
            lent = getattr(live["Context"], part, None)
            surface |= {f"context.{part}.{n}": describe_value(getattr(lent, n)) for n in names if hasattr(lent, n)}
    return surface | describe_commands() | describe_routes() | describe_connector()


@contextmanager
def live_objects():
    """By class name. They come from a real transfer, in the way in which a user or a backend gets them."""
    live, make_inlet = {}, ProcMemBackend.inlet

    def inlet(backend, route):
        made = make_inlet(backend, route)
        live.update(Context=backend.context, Ring=made.ring)
        return made

    with mock.patch.object(sys, "path", [*sys.path, str(SITE)]), mock.patch.object(ProcMemBackend, "inlet", inlet):
        (_, sender), (_, receiver) = move.open_rank("procmem"), move.open_rank("procmem")
        with sender, receiver:
            outgoing, incoming = move.post("surface", sender, receiver)
            move.require_done(outgoing, incoming)
            table = live["Context"].table
            described = {"PageTable": table, "LayerGroup": table.groups[0], "Buffer": table.groups[0].buffers[0]}
            yield live | described | {"Transceiver": receiver, "Transfer": incoming}


def describe_class(path, cls, instance=None, expected=()):
    public = {name for module in MODULES for name in importlib.import_module(module).__all__}
    bases = [base.__name__ for base in cls.__mro__[1:-1] if base.__name__ in public or base.__module__ == "builtins"]
    facts = {"bases": bases, "abstract": sorted(getattr(cls, "__abstractmethods__", ()))}
    if issubclass(cls, enum.Enum):
        return {path: facts} | {f"{path}.{name}": {"value": repr(m.value)} for name, m in cls.__members__.items()}
    if cls.__name__ not in NOT_BUILT_BY_USERS and (parameters := describe_parameters(cls)) is not None:
        facts["parameters"] = parameters
    surface = {path: facts} | describe_members(path, cls if instance is None else instance, expected)
    if dataclasses.is_dataclass(cls):
        facts["frozen"] = cls.__dataclass_params__.frozen
        surface |= {f"{path}.{field.name}": {} for field in dataclasses.fields(cls) if field.name[0] != "_"}
    return surface


def describe_members(path, owner, expected=()):
    cls = owner if inspect.isclass(owner) else type(owner)
    inherited = {name for base in cls.__mro__ if base in (BaseException, tuple) for name in dir(base)}
    names = {name for name in dir(owner) if name[0] != "_" or name in PROTOCOLS} - inherited
    names |= {name.rpartition(".")[2] for name in expected if name.rpartition(".")[0] == path}
    surface = {}
    for name in sorted(name for name in names if hasattr(owner, name)):
        facts = surface[f"{path}.{name}"] = {} if name in PROTOCOLS else describe_value(getattr(owner, name))
        if "parameters" in facts:
            if isinstance(inspect.getattr_static(cls, name, None), classmethod | staticmethod):
                facts["on_class"] = True
            elif owner is cls:
                facts["parameters"] = facts["parameters"][1:]
            if name in getattr(cls, "__abstractmethods__", ()):
                facts["implemented_by_users"] = True
    return surface


def describe_value(value):
    """Of anything but a function, only that it exists: an attribute may become a property."""
    parameters = describe_parameters(value) if inspect.isroutine(value) else None
    return {} if parameters is None else {"parameters": parameters}


def describe_parameters(function):
    """The name, the kind and the default of each, or None if Python cannot tell."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return None
    return [[p.name, p.kind.name, None if p.default is p.empty else show(p.default)] for p in parameters]


def show(default):
    """A dataclass shows only what differs from its defaults, since it may gain fields."""
    if dataclasses.is_dataclass(default) and not inspect.isclass(default):
        fields = [field.name for field in dataclasses.fields(default) if getattr(default, field.name) != field.default]
        return f"{type(default).__name__}({', '.join(f'{name}={getattr(default, name)!r}' for name in fields)})"
    return default.__qualname__ if inspect.isclass(default) or inspect.isroutine(default) else repr(default)


def describe_commands():
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as run, mock.patch.object(sys, "stdout"):
        importlib.import_module("kvferry.cli").main()
    root, surface = typer.main.get_command(run.call_args.args[0]), {}
    for path, command in {"$ kvferry": root, **{f"$ kvferry {n}": c for n, c in root.commands.items()}}.items():
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        flags = [p for p in command.params if p.param_type_name == "option"]
        named = [(f"argument {number}", p) for number, p in enumerate(arguments, 1)]
        named += [(name, p) for p in flags for name in (*p.opts, *p.secondary_opts)]
        surface[path] = {"required": sorted(name for name, p in named if p.required)}
        for name, p in named:
            values = 0 if getattr(p, "is_flag", False) else p.nargs
            surface[f"{path} {name}"] = {"values": values, "repeatable": p.multiple, "default": str(p.default)}
    return surface


def syntax(package):
    """Each node of a package's source, with its module's name. Importing these would need torch or vLLM."""
    for file in sorted((Path(kf.__file__).parent / package).rglob("*.py")):
        yield from ((file.stem, node) for node in ast.walk(ast.parse(file.read_text())))


def describe_routes():
    surface = {}
    for module, node in syntax("serve"):
        match node:
            case ast.Call(ast.Attribute(ast.Name("web"), method), [ast.Constant(str(route)), _]) if route[:1] == "/":
                server = "worker" if module.startswith("worker") else "frontend"
                surface[f"HTTP {server} {method.upper()} {route}"] = {}
    return surface


def describe_connector():
    from kvferry.engines import vllm
    from kvferry.engines.vllm.settings import transceiver_config

    classes = {node.name for _, node in syntax("engines/vllm") if isinstance(node, ast.ClassDef)}
    surface = {f"kvferry.engines.vllm.{name}": {} for name in vllm.__all__ if name in classes}
    for name, default in dataclasses.asdict(kf.TransceiverConfig()).items():
        transfer = SimpleNamespace(kv_connector_extra_config={name: default})
        try:
            transceiver_config(SimpleNamespace(kv_transfer_config=transfer))
        except kf.UsageError:
            continue
        surface[f"kv_connector_extra_config {name}"] = {}
    return surface


def breaks(released, current):
    """One line for each way in which code that was written for `released` could fail. Additions are none."""
    found = []
    for path, facts in released.items():
        if path not in current:
            found.append(f"{path}: is gone")
        else:
            found += [f"{path}: {problem}" for problem in _changes(facts, current[path])]
    return found


def _changes(old, new):
    for fact, was in old.items():
        now = new.get(fact)
        if fact == "implemented_by_users":
            if len(new.get("parameters", ())) > len(old["parameters"]):
                yield "has a parameter that users' implementations lack"
        elif now is None:
            yield f"has lost its {fact}"
        elif fact == "parameters":
            yield from _parameter_changes(was, now)
        elif fact == "bases":
            yield from (f"no longer derives from {base}" for base in was if base not in now)
        elif fact in ("abstract", "required"):
            yield from (f"{name} is now {fact}" for name in now if name not in was)
        elif now != was:
            yield f"{fact} was {was} and is {now}"


def _parameter_changes(old, new):
    kept = set()
    for position, (name, kind, default) in enumerate(old):
        match = _counterpart(position, name, kind, new)
        if match is None:
            yield f"parameter {name} is gone, has moved or is passed in another way"
            continue
        kept.add(match[0])
        if default is not None and match[2] != default:
            yield f"the default of {name} was {default} and is {match[2]}"
    for name, kind, default in new:
        if name not in kept and kind not in VARIADIC and default is None:
            yield f"parameter {name} is now required"


def _counterpart(position, name, kind, new):
    """The new parameter that takes all that the old one took."""
    if kind in VARIADIC:
        return next((p for p in new if p[1] == kind), None)
    if kind == "KEYWORD_ONLY":
        return next((p for p in new if p[0] == name and p[1] in (kind, "POSITIONAL_OR_KEYWORD")), None)
    if position >= len(new):
        return None
    fits = new[position][1] in POSITIONAL if kind == "POSITIONAL_ONLY" else new[position][:2] == [name, kind]
    return new[position] if fits else None


if __name__ == "__main__":
    lines = (f"{json.dumps(path)}: {json.dumps(facts)}" for path, facts in sorted(describe().items()))
    print("{\n" + ",\n".join(lines) + "\n}")
