"""Each site of a model against its counterpart in the original."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from l2norm import reference, spec
from l2norm.graph import Site, fuse_model
from l2norm.verify import sites
from l2norm.verify.results import Check, Verification

_ALL_DECADES = range(-44, 38)
_DELETED_BY_PYTORCH = 1.0001e-8


def compare_sites(model: ir.Model, original: ir.Model, result: Verification) -> bool:
    """Fuse both in place to read their epsilons, and give the original back those that it lost.

    True if that makes the original more right than it was: lost epsilons, or 16-bit squares.
    """
    refusals = fuse_model(model).refusals
    fuse_model(original)
    ours, theirs = list(sites.forward_nodes(model).values()), sites.forward_nodes(original)
    node_of = {id(site): node for node, site in theirs.items()}
    pairs = _pair(ours, list(theirs.values()))
    checks = []
    lost: Counter[tuple[str, str]] = Counter()
    for site, other in pairs:
        if _lost_epsilon(site, other):
            for name, value in zip(spec.EPSILONS, site.attributes.epsilons, strict=True):
                node_of[id(other)].attributes[name] = ir.AttrFloat32(name, value)
            lost[site.epsilons, other.epsilons] += 1
        else:
            checks.append(_compare(site, other))

    if differing := [check for check in checks if check.verdict == "differs"]:
        result.checks += differing
    elif checks:
        worst = max(checks, key=lambda check: check.error or 0)
        result.checks.append(replace(worst, case=f"{len(checks)} site(s)", detail=""))
    for (true, found), count in lost.items():
        result.notes.append(
            f"the original's export lost {true} at {count} site(s), leaving {found}"
        )
    if unpaired := len(ours) - len(pairs) + len(refusals):
        result.notes.append(f"{unpaired} unfused or unpaired site(s): checked only by the outputs")
    return bool(lost) or any(sites.dtype_of(site).itemsize == 2 for site in theirs.values())


def _pair(ours: list[Site], theirs: list[Site]) -> list[tuple[Site, Site]]:
    """By name, and the rest in order: all if they are as many, else those whose epsilons differ."""
    by_name = {(site.module, site.name): site for site in theirs}
    pairs = [
        (site, by_name.pop(key)) for site in ours if (key := (site.module, site.name)) in by_name
    ]
    paired = {id(site) for both in pairs for site in both}
    ours, theirs = ([site for site in side if id(site) not in paired] for side in (ours, theirs))
    if len(ours) != len(theirs):
        ours, theirs = _unlike(ours, theirs), _unlike(theirs, ours)
    return pairs + list(zip(ours, theirs, strict=False))


def _unlike(these: list[Site], others: list[Site]) -> list[Site]:
    known = {site.epsilons for site in others}
    return [site for site in these if site.epsilons not in known]


def _lost_epsilon(ours: Site, theirs: Site) -> bool:
    """Whether their epsilons are what PyTorch's own export leaves of ours."""
    narrow = sites.dtype_of(theirs).type

    def is_remnant(name: str, true: float, found: float) -> bool:
        remnants = [true, float(narrow(true))]
        if name == "min_norm":  # It may have been applied to the sum of squares.
            remnants.append(math.sqrt(narrow(true**2)))
        elif true <= _DELETED_BY_PYTORCH:
            remnants.append(0)
        return any(math.isclose(found, remnant, rel_tol=1e-6) for remnant in remnants)

    true, found = ours.attributes.epsilons, theirs.attributes.epsilons
    return not np.allclose(true, found, rtol=1e-6, atol=0) and all(
        map(is_remnant, spec.EPSILONS, true, found)
    )


def _compare(ours: Site, theirs: Site) -> Check:
    """The two formulas, exactly evaluated."""
    x = sites.probe_rows(ours, _ALL_DECADES)
    error = sites.error_on_rows(reference.forward(x, sites.on_last_axis(ours)), x, theirs)
    detail = f"{ours.epsilons}; the original has {theirs.epsilons}"
    return Check("epsilons", f"site {ours.name}", error, sites.limit(ours), detail)
