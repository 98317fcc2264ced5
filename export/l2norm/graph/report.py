"""What was fused, and what was left and why."""

import ast
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

import onnx_ir as ir

from l2norm import spec
from l2norm.graph.match.reasons import with_advice
from l2norm.graph.nodes import node_name, read_attributes

_TYPE_NAMES = {number: name for name, number in spec.TYPES.items()}
_MOST_NAMES = 3
_FIRST_NAME = re.compile(r"(?<![^ ])('[^']*')")


def module_path(node: ir.Node) -> str:
    """The PyTorch module that a node came from, or "" for the root or another framework."""
    if scopes := node.metadata_props.get("pkg.torch.onnx.name_scopes"):
        # Outermost first: the modules' full paths, then the name of the operation itself.
        with suppress(ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError):
            return str(ast.literal_eval(scopes)[-2])
        return ""
    name = node.name or ""  # the TorchScript exporter writes /encoder/layer.0/Div
    return ".".join(name.split("/")[1:-1]) if name.startswith("/") else ""


@dataclass(frozen=True)
class Site:
    """One node of our domain."""

    name: str
    module: str
    op: str
    attributes: spec.Attributes
    dtype: str

    @classmethod
    def of(cls, node: ir.Node) -> "Site":
        """Describe a node."""
        dtype = _TYPE_NAMES.get(node.outputs[0].dtype or 0, "unknown")
        return cls(node_name(node), module_path(node), node.op_type, read_attributes(node), dtype)

    @property
    def epsilons(self) -> str:
        """The epsilons that are set, as text."""
        return spec.describe_epsilons(self.attributes)

    def __str__(self) -> str:
        details = f"{self.op} {self.dtype} axes={list(self.attributes.axes)} {self.epsilons}"
        return f"{_place(self.name, self.module)}: {details}"


@dataclass(frozen=True)
class Refusal:
    """Something that looks like a normalisation and was left. The reason ends with what to do."""

    name: str
    module: str
    reason: str

    @classmethod
    def of(cls, node: ir.Node, reason: str) -> "Refusal":
        """Describe a node."""
        return cls(node_name(node), module_path(node), with_advice(reason))

    def __str__(self) -> str:
        return f"{_place(self.name, self.module)}: {self.reason}"


@dataclass(frozen=True)
class DroppedEpsilon:
    """An epsilon that LpNormalization lacks, and the norm below which a row changes without it."""

    name: str
    module: str
    epsilon: str
    value: float
    changes_below: float

    @property
    def effect(self) -> str:
        """In words."""
        subject = "products of norms" if self.epsilon == "min_product" else "norms"
        return f"results change for {subject} below {self.changes_below:.2g}"

    def __str__(self) -> str:
        place = _place(self.name, self.module)
        return f"{place}: without {self.epsilon}={self.value:g}, {self.effect}"


def _place(name: str, module: str) -> str:
    # repr() keeps a model's control characters away from the terminal.
    return f"{name!r} in {module!r}" if module else repr(name)


Entry = TypeVar("Entry", bound=Site | Refusal | DroppedEpsilon)


def alike(entries: Iterable[Entry]) -> list[list[Entry]]:
    """In groups that differ only in their place, so that people read each finding once."""
    groups: dict[Entry, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(replace(entry, name="", module=""), []).append(entry)
    return list(groups.values())


def in_short(names: Iterable[str]) -> str:
    """A few names in full, and many as the first and a count."""
    first, *others = dict.fromkeys(filter(None, names)) or [""]
    is_few = len(others) < _MOST_NAMES
    return ", ".join([first, *others]) if is_few else f"{first} and {len(others)} more"


def short_notes(notes: Iterable[str]) -> list[str]:
    """One for all the notes that differ only in the first name that they quote."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for note in notes:
        before, name, after = (*_FIRST_NAME.split(note, maxsplit=1), "", "")[:3]
        groups.setdefault((before, after), []).append(name)
    return [
        f"{before}{first}{after}" + (f" (also {in_short(others)})" if any(others) else "")
        for (before, after), (first, *others) in groups.items()
    ]


def _lines(entries: Iterable[Entry]) -> Iterator[str]:
    for first, *others in alike(entries):
        also = in_short(repr(other.name) for other in others)
        yield f"  {first} (also {also})" if others else f"  {first}"


@dataclass
class Report:
    """`sites` are the nodes that this call rewrote; `existing` were ours already and stay."""

    sites: list[Site] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    existing: list[Site] = field(default_factory=list)
    dropped_epsilons: list[DroppedEpsilon] = field(default_factory=list)

    def note_opset(self, before: int, after: int) -> None:
        """Say so if the opset changed."""
        if after != before:
            self.notes.append(f"Raised the opset from {before} to {after}.")

    def to_dict(self) -> dict[str, Any]:
        """Plain data, ready for JSON."""
        return asdict(self)

    def __str__(self) -> str:
        lines = [f"{len(self.sites)} site(s)", *_lines(self.sites)]
        for title, count, entries in (
            ("already fused", len(self.existing), _lines(self.existing)),
            ("left alone", len(self.refusals), _lines(self.refusals)),
            ("epsilon(s) dropped", len(self.dropped_epsilons), _lines(self.dropped_epsilons)),
        ):
            if count:
                lines += [f"{count} {title}", *entries]
        return "\n".join(lines + short_notes(self.notes))
