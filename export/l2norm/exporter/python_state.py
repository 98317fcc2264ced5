"""The Python values that a model can reach, outside its parameters and buffers.

A trace sees them as constants. They are found by following attributes, containers, closures and
the globals that the user's functions name.
"""

import argparse
import collections
import functools
import inspect
import itertools
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from l2norm.exporter.places import is_installed
from l2norm.torch.internals import version

Members = Iterator[tuple[str, Any]]
_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic)
_RECORDS = (nn.Module, types.SimpleNamespace, argparse.Namespace)
_LARGEST_COPY = 2**22  # elements. A function may well name a whole data set.
_LONGEST_WALK = 2**12
_UNSET = object()


def _is_users(thing: type | types.ModuleType) -> bool:
    module = thing if inspect.ismodule(thing) else sys.modules.get(thing.__module__)
    name, file = getattr(module, "__name__", "__main__"), getattr(module, "__file__", None)
    return name == "__main__" or (isinstance(file, str) and not is_installed(file))


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if inspect.iscode(constant):
            yield from _names_in(constant)


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        is_alike = first.shape == second.shape and first.dtype == second.dtype
        return is_alike and first.allclose(second, rtol=1e-6, atol=0, equal_nan=True)
    return type(first) is type(second) and (
        first == second or (first != first and second != second)
    )


class Snapshot:
    """Records each value under a path such as `model.head.calls`, and can restore them all."""

    def __init__(self, roots: Mapping[str, Any], weights: Iterable[Tensor]) -> None:
        self._weights = set(map(id, weights))
        self._values: dict[str, Any] = {}
        self._undo: list[Callable[[], Any]] = []
        self._note_generator("the generator of `random`", random.getstate, random.setstate)
        self._note_generator("NumPy's generator", np.random.get_state, np.random.set_state)
        seen: dict[int, Any] = {}
        pending = collections.deque(roots.items())  # Breadth first, which finds the shortest path.
        while pending:
            path, thing = pending.popleft()
            while path in self._values:
                path += " "  # Two functions may each have a variable of one name.
            if isinstance(thing, _PLAIN):
                self._values[path] = thing
            elif id(thing) not in seen and id(thing) not in self._weights:
                seen[id(thing)] = thing
                pending.extend(self._members(path, thing))

    def first_difference(self, other: "Snapshot") -> str | None:
        for path in {**self._values, **other._values}:
            if not _same(self._values.get(path, _UNSET), other._values.get(path, _UNSET)):
                return path.strip()
        return None

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Afterwards, the values and PyTorch's generator are as they were."""
        try:
            with torch.random.fork_rng([]):
                yield
        finally:
            for undo in self._undo:
                undo()

    def _note_generator(self, path: str, get: Callable[[], Any], put: Callable[..., Any]) -> None:
        with np.printoptions(threshold=sys.maxsize):
            self._values[path] = repr(state := get())
        self._undo.append(lambda: put(state))

    def _members(self, path: str, thing: Any) -> Members:
        if isinstance(thing, Tensor):
            self._note_tensor(path, thing)
        elif isinstance(thing, np.ndarray):
            if thing.size <= _LARGEST_COPY and thing.flags.writeable:
                self._values[path] = (copy := thing.copy()).tobytes()
                self._undo.append(lambda: np.copyto(thing, copy))
        elif isinstance(thing, random.Random) and not isinstance(thing, random.SystemRandom):
            self._note_generator(path, thing.getstate, thing.setstate)
        elif isinstance(thing, np.random.RandomState):
            self._note_generator(path, thing.get_state, thing.set_state)
        elif isinstance(thing, np.random.Generator):
            put = functools.partial(setattr, thing.bit_generator, "state")
            self._note_generator(path, lambda: thing.bit_generator.state, put)
        elif isinstance(thing, itertools.count):
            self._values[path] = repr(thing)
        elif isinstance(thing, Iterator) and hasattr(thing, "__length_hint__"):
            self._values[path] = thing.__length_hint__()
        elif isinstance(thing, types.GeneratorType) and thing.gi_frame:
            yield from ((f"{path}'s {k}", v) for k, v in thing.gi_frame.f_locals.items())
        elif isinstance(thing, dict | list | tuple | set | collections.deque):
            yield from self._items(path, thing)
        elif isinstance(thing, types.FunctionType):
            yield from self._variables(thing)
        elif isinstance(thing, types.MethodType):
            yield from ((path, thing.__self__), (path, thing.__func__))
        elif isinstance(thing, staticmethod | classmethod | property):
            yield path, thing.fget if isinstance(thing, property) else thing.__func__
        elif isinstance(thing, functools.partial):
            yield from ((path, thing.func), (f"{path}.args", thing.args), (path, thing.keywords))
        elif isinstance(thing, type):
            for base in filter(_is_users, thing.__mro__):
                yield from self._attributes(base.__name__, base, list(vars(base)))
        elif isinstance(thing, _RECORDS) or _is_users(type(thing)):
            yield from self._fields(path, thing)

    def _note_tensor(self, path: str, tensor: Tensor) -> None:
        self._values[path] = before = version(tensor)
        if tensor.layout == torch.strided and tensor.is_cpu and tensor.numel() <= _LARGEST_COPY:
            self._values[path] = copy = tensor.detach().clone()
            self._undo.append(lambda: version(tensor) == before or tensor.data.copy_(copy))

    def _keep_contents(self, container: Any) -> None:
        is_dict = isinstance(container, dict)
        before = list(container.items() if is_dict else container)

        def flat(items: Any) -> list[int]:
            return list(map(id, itertools.chain(*items) if is_dict else items))

        def undo() -> None:
            if flat(container.items() if is_dict else container) != flat(before):
                container.clear()
                fill = getattr(container, "extend", None) or container.update
                fill(dict(before) if is_dict else before)

        self._undo.append(undo)

    def _items(self, path: str, container: Any) -> Members:
        self._values[f"the length of {path}"] = len(container)
        self._keep_contents(container)
        if len(container) <= _LONGEST_WALK:
            is_dict = isinstance(container, dict)
            for position, item in enumerate(container):
                key = item if is_dict and isinstance(item, _PLAIN) else position
                yield f"{path}[{key!r}]", container[item] if is_dict else item

    def _fields(self, path: str, thing: Any) -> Members:
        yield path, type(thing)
        yield from self._attributes(path, thing, list(getattr(thing, "__slots__", ())))
        self._keep_contents(fields := getattr(thing, "__dict__", {}))
        for name, value in fields.items():
            if name in ("_modules", "_parameters", "_buffers") and isinstance(value, dict):
                self._keep_contents(value)
                yield from ((f"{path}.{key}", member) for key, member in value.items())
            else:
                yield f"{path}.{name}", value

    def _attributes(self, path: str, owner: Any, names: list[str]) -> Members:
        def read(name: str) -> Any:
            is_slot = not isinstance(owner, type | types.ModuleType)
            return getattr(owner, name, _UNSET) if is_slot else vars(owner).get(name, _UNSET)

        before = {name: value for name in names if (value := read(name)) is not _UNSET}

        def undo() -> None:
            for name, value in before.items():
                if read(name) is not value:
                    setattr(owner, name, value)

        self._undo.append(undo)
        return ((f"{path}.{name}", value) for name, value in before.items())

    def _variables(self, function: types.FunctionType) -> Members:
        """The values that a function can reach. For an installed one, only what it wraps."""
        code, scope = function.__code__, function.__globals__
        is_own = not is_installed(code.co_filename)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            for _, value in self._attributes(
                name, cell, ["cell_contents"] if _is_full(cell) else []
            ):
                if is_own or callable(value):
                    yield name, value
        if is_own:
            yield f"{function.__name__}'s defaults", function.__defaults__
            yield function.__name__, vars(function)
            names = list(dict.fromkeys(_names_in(code)))
            named = {name: scope[name] for name in names if name in scope}
            self._undo.append(lambda: scope.update(named))
            for name, value in named.items():
                if inspect.ismodule(value):
                    yield from self._attributes(name, value, names if _is_users(value) else [])
                else:
                    yield name, value


def _is_full(cell: types.CellType) -> bool:
    return cell != types.CellType()
