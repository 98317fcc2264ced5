"""Prints the worst error of every back end, and of today's tools on the same cases.

python -m runtime_tests.parity [PART OF A BACK END'S NAME ...]
"""

import logging
import sys
import warnings
from collections import defaultdict

from l2norm import spec
from l2norm.bench import machine
from l2norm.cli.output import print_line, print_table
from runtime_tests.parity import backends, cases, peers, values
from runtime_tests.parity.measure import measure

KIND_GROUPS = {
    "moderate": list(values.MODERATE),
    "extreme": [kind for kind in values.KINDS if kind not in values.MODERATE],
}


def worst(backend, direction, kinds):
    """A cell per type: the largest error, and whether every promise was kept."""
    for type_name in spec.TYPES:
        if type_name not in backend.types:
            yield "-", True
            continue
        chosen = filter(backend.covers, cases.sample(type_name, backend.case_count, direction))
        results = [result for case in chosen for result in measure(backend, case, direction, kinds)]
        error = max(result.error for result in results)
        # Zero in place of a bfloat16 is only 128 ULP off.
        is_wrong = error > (100 if type_name == "bfloat16" else 1000)
        text = "wrong" if is_wrong else f"{error:.{3 if error > 10 else 2}g}"
        yield text, all(result.error <= result.allowed for result in results)


def main(wanted):
    logging.disable(logging.WARNING)  # PyTorch's exporter would bury the tables
    warnings.simplefilter("ignore")
    rows, absent, broken = defaultdict(list), [], []
    for backend in [*backends.discover(), *peers.PEERS]:
        if wanted and not any(part in backend.name for part in wanted):
            continue
        if reason := backend.unavailable():
            absent.append((backend.name, reason))
            continue
        for direction in backend.directions:
            for group, kinds in KIND_GROUPS.items():
                texts, kept = zip(*worst(backend, direction, kinds), strict=True)
                rows[direction].append((backend.name, group, *texts))
                is_promised = backend.is_kernel or group == "moderate"
                if is_promised and not all(kept) and backend not in peers.PEERS:
                    broken.append((backend.name, direction, group))
    columns = ("back end", "values", *spec.TYPES)
    print_table("Forward: worst error in ULP", columns, rows["forward"])
    print_table("Gradient: worst error over the kernels' bound", columns, rows["gradient"])
    print_table("Cosine: worst error over the kernels' bound", columns, rows["cosine"])
    print_table("All pairs: worst error over the kernels' bound", columns, rows["pairwise"])
    print_table("Did not run", ("back end", "why"), absent)
    print_table("Broke its promise", ("back end", "direction", "values"), broken)
    print_line(machine.summary(machine.describe()))
    return bool(broken)


sys.exit(main(sys.argv[1:]))
