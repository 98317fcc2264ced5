"""Checks, then times, every installed peer on one workload."""

import importlib
import importlib.util
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from l2norm import reference, spec
from l2norm.bench.peer import KERNEL, Peer, Role
from l2norm.bench.timing import Timing, time_against_first
from l2norm.bench.verdict import RelativeTime
from l2norm.bench.workload import Buffers, Workload
from l2norm.errors import L2NormError, needs_extra

PEER_FRAMEWORKS = ("torch", "openvino")
_PEERS = "l2norm.bench.peers"


@dataclass(frozen=True)
class Entry:
    name: str
    role: Role
    timing: Timing
    relative: RelativeTime  # to our kernel
    error: float | None

    def to_dict(self) -> dict[str, Any]:
        times = {**self.timing._asdict(), **self.relative.to_dict()}
        return {"name": self.name, "role": self.role, **times, "error": self.error}


@dataclass(frozen=True)
class Comparison:
    workload: Workload
    entries: list[Entry]

    def fastest(self, name_or_role: str) -> Entry | None:
        matching = (entry for entry in self.entries if name_or_role in (entry.name, entry.role))
        return min(matching, key=lambda entry: entry.timing.median, default=None)

    def ratio(self, name_or_role: str, base: str = KERNEL) -> float | None:
        """That peer's time over the base's, if both ran."""
        peer, ours = self.fastest(name_or_role), self.fastest(base)
        return peer.timing.median / ours.timing.median if peer and ours else None

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self.workload), "entries": [entry.to_dict() for entry in self.entries]}


def installed_frameworks() -> list[str]:
    return [f"{_PEERS}.{name}" for name in PEER_FRAMEWORKS if importlib.util.find_spec(name)]


def checked_error(peer: Peer, workload: Workload, buffers: Buffers) -> float | None:
    if peer.role == "floor":
        return None
    buffers.out.fill(0)
    peer.run()
    error = buffers.error(peer.result() if peer.result else buffers.out)
    allowed = reference.FORWARD_ULP[workload.type] if workload.op == spec.FORWARD else 1
    if peer.role == "ours" and not error <= allowed:
        raise L2NormError(f"{peer.name} is wrong on {workload}: error {error:g}, over {allowed}")
    return error


def compare(workload: Workload, modules: Sequence[str], seconds: float) -> Comparison:
    """ONNX Runtime's peers always run. `modules` names other modules that have a `peers`."""
    with needs_extra("cpu"):
        sources = list(map(importlib.import_module, [f"{_PEERS}.onnxruntime", *modules]))
    buffers = Buffers(workload)
    peers = [peer for source in sources for peer in source.peers(workload, buffers)]
    errors = [checked_error(peer, workload, buffers) for peer in peers]
    timings = time_against_first({peer.name: peer.run for peer in peers}, seconds)
    entries = [
        Entry(peer.name, peer.role, *timings[peer.name], error)
        for peer, error in zip(peers, errors, strict=True)
    ]
    return Comparison(workload, entries)
