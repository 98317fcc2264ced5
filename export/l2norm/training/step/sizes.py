"""The variable sizes of one trace, and everything that the trace assumes about them."""

import builtins
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import sympy
import torch
from torch import SymBool, SymInt, Tensor

from l2norm.exporter import places
from l2norm.torch import internals

Symbol = Any  # SymPy's
Condition = Any  # a SymPy expression of symbols
# The functions in which PyTorch tests that a layer has enough values.
_LAYERS = {"_verify_batch_size": "batch_norm", "_verify_spatial_size": "instance_norm"}


@dataclass(frozen=True)
class Assumption:
    condition: Condition
    cause: str  # what a batch that breaks it is told. {condition} stands for the condition.


class Sizes:
    """Each size has its value for the example. That decides any question about the size, and the
    answer becomes an assumption."""

    def __init__(self) -> None:
        self.place = ""  # of the model's call that is being traced or differentiated
        self.squeezed: dict[Symbol, str] = {}  # where an axis would go if this size were 1
        self.mode = internals.fake_mode(self._note_call)
        self._branches: dict[Condition, str] = {}
        self._calls: dict[Condition, str] = {}

    def new(self, example: int, *, least: int | None) -> SymInt:
        return internals.new_size(self.mode, example, least)

    def assumptions(self, tried_at_one: list[Symbol]) -> list[Assumption]:
        """Leaves out where PyTorch only asks whether one of these sizes is 1.

        It does so all the time, to choose a layout. The export tries such a batch instead.
        """
        calls = self._calls | {sympy.Ne(size, 1): at for size, at in self.squeezed.items()}
        needed = {
            _unless_one(
                condition, tried_at_one
            ): f"the call{at} was exported only for {{condition}}"
            for condition, at in calls.items()
            if condition not in self._branches
        }
        pairs = *self._branches.items(), *needed.items()
        return [Assumption(*pair) for pair in pairs if pair[0] is not sympy.true]

    def branch(self, question: SymBool) -> bool:
        """The example's side of an `if` in the model."""
        condition, outcome = question.node.expr, bool(question)
        self._note_branch(condition, outcome, _branch_cause())
        return outcome

    def _note_branch(self, condition: Condition, outcome: bool, cause: str) -> None:
        if condition.free_symbols:
            self._branches.setdefault(condition if outcome else ~condition, cause)

    def _note_call(self, condition: Condition) -> None:
        self._calls.setdefault(condition, places.here() or self.place)

    @contextmanager
    def in_python(self) -> Iterator[None]:
        """Follows what the model's own code does with sizes.

        `len` would fix a size, and `min` and `max` would settle on the example's choice.
        """
        decide = SymBool.__bool__

        def branch(question: SymBool) -> bool:
            condition, outcome = question.node.expr, decide(question)
            if cause := _cause_of_branch(inspect.currentframe()):
                self._note_branch(condition, outcome, cause)
            return outcome

        with (
            mock.patch.object(SymBool, "__bool__", branch),
            mock.patch.multiple(
                builtins,
                len=functools.partial(_length, len),
                min=functools.partial(_choice, min, torch.sym_min),
                max=functools.partial(_choice, max, torch.sym_max),
            ),
        ):
            yield


def symbol_of(size: SymInt) -> Symbol:
    """Take it at once: an assumption may later replace the symbol by a number."""
    return size.node.expr


def _unless_one(condition: Condition, sizes: list[Symbol]) -> Condition:
    larger = {size: sympy.Dummy(integer=True, nonnegative=True) + 2 for size in sizes}
    if condition.xreplace(larger) is sympy.true:
        return sympy.true
    if not isinstance(condition, sympy.Ne):
        return condition
    return sympy.Or(condition, *(sympy.Eq(size, 1) for size in condition.free_symbols & {*sizes}))


def _cause_of_branch(frame: Any) -> str | None:
    asker = frame.f_back
    if asker.f_code.co_name == "__bool__":  # `if size:` asks through the size.
        asker = asker.f_back
    if layer := _LAYERS.get(asker.f_code.co_name):
        return f"{layer} needs more than 1 value per channel when training"
    return _branch_cause() if places.is_model_code(asker) else None


def _branch_cause() -> str:
    return f"this batch's sizes or values take a branch{places.here()} that was not exported"


def _length(usual: Callable[[Any], int], thing: Any, /) -> Any:
    return thing.__len__() if isinstance(thing, Tensor) else usual(thing)


def _choice(usual: Any, symbolic: Any, /, *args: Any, **kwargs: Any) -> Any:
    types = set(map(type, args))
    if SymInt in types and types <= {int, SymInt} and args[1:] and not kwargs:
        return functools.reduce(symbolic, args)
    return usual(*args, **kwargs)
