"""What was fused, and what was left and why."""

import ast
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

import onnx_ir as ir

from l2norm import spec
from l2norm.graph.match.reasons import with_advice
from l2norm.graph.nodes import node_name, read_attributes

_TYPE_NAMES = {number: name for name, number in spec.TYPES.items()}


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
        names = (*spec.EPSILONS, "min_product")
        values = ((name, getattr(self.attributes, name, 0)) for name in names)
        return " ".join(f"{name}={value:g}" for name, value in values if value) or "no epsilon"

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
        lines = [f"{len(self.sites)} site(s)", *(f"  {site}" for site in self.sites)]
        for title, entries in (
            ("already fused", self.existing),
            ("left alone", self.refusals),
            ("epsilon(s) dropped", self.dropped_epsilons),
        ):
            if entries:
                lines += [f"{len(entries)} {title}", *(f"  {entry}" for entry in entries)]
        return "\n".join(lines + self.notes)
