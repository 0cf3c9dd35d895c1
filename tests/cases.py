"""Lets a slow test run only some of its parameters, unless pytest is given `--all-cases`."""

from collections import defaultdict

import pytest


def skip_extra_cases(items):
    """`@pytest.mark.default_cases(ID, ...)` names those that always run, by their ids."""
    marked = defaultdict(list)
    for item in items:
        if item.get_closest_marker("default_cases"):
            marked[item.function].append(item)
    for cases in marked.values():
        kept = set(cases[0].get_closest_marker("default_cases").args)
        if not kept <= {case.callspec.id for case in cases}:
            continue  # the command names single cases, or a case has another id now
        for case in cases:
            if case.callspec.id not in kept:
                case.add_marker(pytest.mark.skip(reason="--all-cases runs it"))
