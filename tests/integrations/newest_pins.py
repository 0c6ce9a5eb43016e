"""tokenrail's ranges admit what the newest engines ask for. `make test-engines` runs this."""

import importlib.metadata
import os

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

# SGLang pins it through outlines 0.1.11.
INDIRECT = {"sglang": ["outlines-core==0.1.26"], "vllm": []}


def by_name(lines):
    wanted = (each for each in map(Requirement, lines) if not each.marker or each.marker.evaluate())
    return {canonicalize_name(each.name): each.specifier for each in wanted}


@pytest.mark.parametrize("engine", INDIRECT)
def test_each_shared_package_has_a_version_that_suits_both(engine):
    (found,) = importlib.metadata.distributions(name=engine, path=[os.environ["NEWEST_ENGINES"]])
    theirs = by_name(found.requires + INDIRECT[engine])
    own = by_name(importlib.metadata.requires("tokenrail"))
    assert {"llguidance", "outlines-core", "torch"} <= own.keys() & theirs.keys()
    for name in own.keys() & theirs.keys():
        both = own[name] & theirs[name]
        assert not both or any(bound.version in both for bound in both), f"{name}: {both}"
