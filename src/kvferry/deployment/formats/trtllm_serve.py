"""The file of `trtllm-serve disaggregated`: `context_servers` and `generation_servers`, which inherit the top level."""

from dataclasses import fields

from kvferry.deployment.description import ROLES
from kvferry.deployment.schema import Reader, nearest
from kvferry.deployment.section import Outline, Section, settings_of
from kvferry.deployment.serving_keys import Servers, Service

_SECTIONS = {role: f"{role}_servers" for role in ROLES}
_SERVICE_KEYS = {field.name for field in fields(Service)} | Service.INERT


def matches(document: dict[str, object]) -> bool:
    return any(key.lower() in _SECTIONS.values() for key in document)


def outline(reader: Reader, document: dict[str, object]) -> Outline:
    top = reader.fold(document, "", Servers.ALIASES)
    if "test_matrix" in top and not matches(document):
        reader.error("generation_servers", "is missing; this looks like a file for `kvferry sweep`")
    service_reader = Reader()
    service = service_reader.read(Service, {key: value for key, value in top.items() if key in _SERVICE_KEYS})
    reader.adopt_errors(service_reader, "")

    inherited = {}
    own_keys = [*_SERVICE_KEYS, *_SECTIONS.values()]
    for key, value in top.items():
        meant = nearest(key, own_keys, 0.8)
        if meant is None:
            inherited[key] = value
        elif key not in own_keys:
            reader.error(key, f"unknown key; did you mean {meant}?")

    sections = {}
    for role, name in _SECTIONS.items():
        keys = top.get(name)
        if keys is None:
            continue
        if not isinstance(keys, dict):
            reader.error(name, "must be a mapping of keys to values")
            keys = {}
        sections[role] = Section(role, "trtllm", name, keys, inherited=inherited)
    return Outline(sections, service, settings_of(service_reader, ""))
