"""Finds the built-in rules in the files of ``rules/``, and lists what they declare."""

import importlib
import inspect
import pkgutil
from collections.abc import Iterator

from trainmon.diagnosis import rules
from trainmon.diagnosis.builtin import BuiltinRule, Threshold, WorkersRule
from trainmon.diagnosis.rule import Rule


def _discover() -> Iterator[type[BuiltinRule]]:
    """Files whose names begin with an underscore hold helpers, not rules."""
    for file in pkgutil.iter_modules(rules.__path__):
        if file.name.startswith("_"):
            continue
        module = importlib.import_module(f"{rules.__name__}.{file.name}")
        defined = [
            each
            for _, each in inspect.getmembers(module, inspect.isclass)
            if issubclass(each, Rule) and each.__module__ == module.__name__
        ]
        found = [each for each in defined if issubclass(each, BuiltinRule)]
        if found != defined or {getattr(each, "code", None) for each in found} != {file.name}:
            raise TypeError(f"{module.__name__} must define a BuiltinRule with code={file.name!r}")
        yield from found


def thresholds_of(rule_class: type[Rule]) -> list[Threshold]:
    members = [each for base in rule_class.__mro__ for each in vars(base).values()]
    return [each for each in members if isinstance(each, Threshold)]


def _thresholds() -> dict[str, Threshold]:
    found: dict[str, Threshold] = {}
    for rule_class in RULES:
        for each in thresholds_of(rule_class):
            if found.setdefault(each.name, each) is not each:
                raise TypeError(f"two rules declare the threshold {each.name!r}")
    return found


BUILTIN = tuple(sorted(_discover(), key=lambda rule_class: (rule_class.order, rule_class.code)))
"""All built-in rules, with causes before their symptoms."""
RULES = tuple(each for each in BUILTIN if not issubclass(each, WorkersRule))
"""The rules that diagnose one worker."""
WORKER_RULES = tuple(each for each in BUILTIN if issubclass(each, WorkersRule))
"""The rules that compare workers."""
CODES = tuple(each.code for each in RULES)
"""The built-in codes that ``stop_on`` and mutes accept."""
THRESHOLDS = _thresholds()
VIEWS = {
    each.code: {
        "heat_map": each.heat_map,
        "tab": each.tab,
        "subject": next(iter(each.evidence), None),
        "unit": each.unit,
    }
    for each in (*WORKER_RULES, *RULES)
}
"""By code, what the pages need in order to show a finding and to link to its evidence. Where two
rules share a code, this is the one for one worker: the other's findings name a rank."""
