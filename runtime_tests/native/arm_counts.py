"""Counts the instructions that an ARM64 build runs for each element, from qemu's trace.

python -m runtime_tests.native.arm_counts LIBRARY  # an ARM64 libl2norm.so
"""

import itertools
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

from l2norm import spec
from l2norm.cli.output import print_table
from runtime_tests import arm64
from runtime_tests.native import runner
from runtime_tests.parity import values
from runtime_tests.parity.cases import Case

LAYOUTS = {"rows": (32, 512), "short rows": (400, 41), "columns": (1, 128, 128)}
# Each matches the instruction only where it works on a whole vector.
KINDS = {
    "all": r".",
    "multiply-add": r"fml[as] +v\d+\.(4s|2d)",
    "from float16": r"fcvtl2? +v\d+\.4s",
    "to float16": r"fcvtn2? +v\d+\.[48]h",
}


class Counting:
    def __init__(self, library, folder):
        program = runner.linked([arm64.GCC["CMAKE_CXX_COMPILER"]], library, folder / "runner")
        self._folder = folder
        tracing = "-d", "in_asm,exec,nochain", "-D", folder / "trace"
        loading = "-E", "LD_DEBUG=files", "-E", f"LD_DEBUG_OUTPUT={folder / 'loaded'}"
        self._command = *arm64.emulator(folder), *tracing, *loading, program
        with runner.started(*self._command):
            pass
        self._idle = self._totals()

    def _addresses_of_the_library(self):
        [report] = self._folder.glob("loaded.*")
        mapping = r"libl2norm\.so .*link map\n.*base: (\w+) +size: (\w+)"
        base, size = (int(number, 16) for number in re.search(mapping, report.read_text()).groups())
        report.unlink()
        return range(base, base + size)

    def _totals(self):
        """qemu lists a block of code once, and then names its address each time that it runs."""
        trace, ours = (self._folder / "trace").read_text(), self._addresses_of_the_library()
        blocks = re.findall(r"^IN:.*\n(0x([0-9a-f]+):.*\n(?:0x.*\n)*)", trace, re.MULTILINE)
        code = {int(address, 16): lines.splitlines() for lines, address in blocks}
        runs = Counter(re.findall(r"^Trace .*?/([0-9a-f]+)/", trace, re.MULTILINE))
        lines = Counter()
        for address, count in runs.items():
            if int(address, 16) in ours:
                lines.update(dict.fromkeys(code[int(address, 16)], count))
        return {
            kind: sum(count for line, count in lines.items() if re.search(pattern, line))
            for kind, pattern in KINDS.items()
        }

    def per_element(self, type_name, layout, direction):
        case = Case(type_name, LAYOUTS[layout], (1,), "min_norm")
        dy, x, _ = values.make(case)
        inputs = (x, None) if direction == "forward" else (dy, x, None)
        with runner.started(*self._command) as backend:
            getattr(backend, direction)(case)(*inputs)
        return {kind: (total - self._idle[kind]) / x.size for kind, total in self._totals().items()}


def main():
    with tempfile.TemporaryDirectory() as folder:
        counting = Counting(Path(sys.argv[1]).absolute(), Path(folder))
        rows = [
            [*case, *(f"{count:.2f}" for count in counting.per_element(*case).values())]
            for case in itertools.product(spec.TYPES, LAYOUTS, ("forward", "gradient"))
        ]
    print_table("Instructions for each element", ("type", "layout", "", *KINDS), rows)


if __name__ == "__main__":
    main()
