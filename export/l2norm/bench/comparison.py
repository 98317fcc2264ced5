"""Checks, then times, every installed rival on one workload."""

import importlib
import importlib.util
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from l2norm import reference
from l2norm.bench.rivals import KERNEL, Rival, Role
from l2norm.bench.timing import Timing, time_interleaved
from l2norm.bench.workload import Buffers, Workload
from l2norm.errors import L2NormError, needs_extra

PEER_FRAMEWORKS = ("torch", "openvino")


@dataclass(frozen=True)
class Entry:
    name: str
    role: Role
    timing: Timing
    error: float | None

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "role": self.role, **self.timing._asdict(), "error": self.error}


@dataclass(frozen=True)
class Comparison:
    workload: Workload
    entries: list[Entry]

    def fastest(self, name_or_role: str) -> Entry | None:
        matching = (entry for entry in self.entries if name_or_role in (entry.name, entry.role))
        return min(matching, key=lambda entry: entry.timing.median, default=None)

    def ratio(self, name_or_role: str, base: str = KERNEL) -> float | None:
        """That rival's time over the base's, if both ran."""
        rival, ours = self.fastest(name_or_role), self.fastest(base)
        return rival.timing.median / ours.timing.median if rival and ours else None

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self.workload), "entries": [entry.to_dict() for entry in self.entries]}


def installed_frameworks() -> list[str]:
    return [name for name in PEER_FRAMEWORKS if importlib.util.find_spec(name)]


def _checked_error(rival: Rival, workload: Workload, buffers: Buffers) -> float | None:
    if rival.role == "floor":
        return None
    buffers.out.fill(0)
    rival.run()
    error = buffers.error(rival.result() if rival.result else buffers.out)
    allowed = 1 if workload.gradient else reference.FORWARD_ULP[workload.type]
    if rival.role == "ours" and not error <= allowed:
        raise L2NormError(f"{rival.name} is wrong on {workload}: error {error:g}, over {allowed}")
    return error


def compare(workload: Workload, frameworks: Sequence[str], seconds: float) -> Comparison:
    """ONNX Runtime's rivals always run; `frameworks` adds those of `PEER_FRAMEWORKS`."""
    with needs_extra("cpu"):
        modules = [
            importlib.import_module(f"l2norm.bench.rivals.{name}")
            for name in ("onnxruntime", *frameworks)
        ]
    buffers = Buffers(workload)
    rivals = [rival for module in modules for rival in module.rivals(workload, buffers)]
    errors = [_checked_error(rival, workload, buffers) for rival in rivals]
    timings = time_interleaved({rival.name: rival.run for rival in rivals}, seconds)
    entries = [
        Entry(rival.name, rival.role, timings[rival.name], error)
        for rival, error in zip(rivals, errors, strict=True)
    ]
    return Comparison(workload, entries)
