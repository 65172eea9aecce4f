"""Calls between the tests' process and the solution's, which share no memory.

Only plain data crosses, as JSON. Any other object stays where it is, and the other side gets a `Remote` for
it. So a solution can neither patch what the tests use, nor return an object that claims to equal anything.
"""

import builtins
import json
import operator
import socket
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
MAPPINGS = {kind.__name__: kind for kind in (dict, Counter, OrderedDict)}
BY_FIELDS = {
    "range": ("builtins", ("start", "stop", "step")),
    "timedelta": ("datetime", ("days", "seconds", "microseconds")),
}
# The module of each type that is sent as the text from which it can be rebuilt.
AS_TEXT = {"Decimal": "decimal", "Fraction": "fractions", "complex": "builtins"}
AS_ISO_TEXT = ("date", "datetime", "time")
Operations = Mapping[str, Callable[..., Any]]


class Lost(BaseException):
    """The other process has ended, or sent nonsense. A test's `except Exception` does not catch this."""


def _call(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Return the result, and each argument that the call may have changed in place."""
    result = function(*arguments, **keywords)
    given = (*arguments, *keywords.values())
    return result, [each if type(each) in (list, dict, set) else None for each in given]


def _if_public(operation: Callable[..., Any]) -> Callable[..., Any]:
    """Allow an operation only on the public attributes of a test's own data, which lead to nothing else."""

    def guarded(owner: Any, name: str, *value: Any) -> Any:
        if name.startswith("_") or type(owner).__module__ != "__main__" or hasattr(owner, "assertEqual"):
            raise AttributeError(f"the code cannot use `{name}` of a test's {type(owner).__name__}")
        return operation(owner, name, *value)

    return guarded


_ON_ANY_OBJECT = (bool, len, iter, next, operator.getitem, operator.contains, operator.add, operator.mul)
# This is what the solution may do with the objects that a test hands it. The tests may do more with its own.
LIMITED_USE: Operations = {
    "call": _call,
    **{each.__name__: each for each in _ON_ANY_OBJECT},
    **{each.__name__: _if_public(each) for each in (getattr, setattr)},
}
ANY_USE: Operations = {
    **LIMITED_USE,
    **{each.__name__: each for each in (getattr, setattr, str, isinstance, operator.setitem)},
}


def _forward(operation: str) -> Callable[..., Any]:
    return lambda self, *arguments: self._peer.ask(operation, self, *arguments)


class Remote:
    """An object in the other process. It equals only itself."""

    _peer: "Peer"
    _number: int

    def __init__(self, peer: "Peer", number: int) -> None:
        vars(self).update(_peer=peer, _number=number)

    __getattr__, __setattr__ = _forward("getattr"), _forward("setattr")
    __getitem__, __setitem__ = _forward("getitem"), _forward("setitem")
    __bool__, __len__, __str__ = _forward("bool"), _forward("len"), _forward("str")
    __iter__, __next__ = _forward("iter"), _forward("next")
    __add__, __mul__, __contains__ = _forward("add"), _forward("mul"), _forward("contains")

    def __instancecheck__(self, instance: Any) -> bool:
        return bool(self._peer.ask("isinstance", instance, self))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Call the object, and repeat here what it did to lists, dicts and sets among the arguments."""
        result, after = self._peer.ask("call", self, arguments, keywords)
        for own, changed in zip((*arguments, *keywords.values()), after, strict=True):
            if type(own) is type(changed) is list and own != changed:
                own[:] = changed
            elif type(own) is type(changed) and isinstance(own, dict | set) and own != changed:
                own.clear()
                own.update(changed)
        return result


class Peer:
    """The other process, which may ask for `operations` on the objects that it was sent."""

    def __init__(self, descriptor: int, operations: Operations) -> None:
        self._stream = socket.socket(fileno=descriptor).makefile("rw", encoding="ascii")
        self._operations = operations
        self._lent: dict[int, Any] = {}
        self._remotes: dict[int, Remote] = {}

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if kind.__module__ == "numpy" and hasattr(value, "tolist"):
            listed = self._encode(value.tolist())
            return ["array", [listed, value.dtype.str]] if kind.__name__ == "ndarray" else listed
        if kind.__name__ in BY_FIELDS and BY_FIELDS[kind.__name__][0] == kind.__module__:
            return [kind.__name__, [getattr(value, field) for field in BY_FIELDS[kind.__name__][1]]]
        if kind is Remote:
            return ["yours", value._number]
        if value is None or isinstance(value, bool | float | str):
            return value
        if isinstance(value, int):
            return value if abs(value) < 2**63 else ["int", hex(value)]
        if isinstance(value, bytes | bytearray):
            return ["bytes", value.hex()]
        if isinstance(value, dict):
            name = kind.__name__ if kind in MAPPINGS.values() else "dict"
            return [name, [self._encode(item) for item in value.items()]]
        for name, collection in COLLECTIONS.items():
            if isinstance(value, collection):
                return [name, list(map(self._encode, value))]
        if AS_TEXT.get(kind.__name__, "datetime" if kind.__name__ in AS_ISO_TEXT else "") == kind.__module__:
            return [kind.__name__, str(value)]
        self._lent[id(value)] = value
        return ["mine", id(value)]

    def _decode(self, data: Any) -> Any:
        if not isinstance(data, list):
            return data
        name, content = data
        match name:
            case "yours":
                return self._lent[content]
            case "mine":
                return self._remotes.setdefault(content, Remote(self, content))
            case "int":
                return int(content, 16)
            case "bytes":
                return bytes.fromhex(content)
            case "array":
                return import_module("numpy").array(self._decode(content[0]), content[1])
            case _ if name in BY_FIELDS:
                return getattr(import_module(BY_FIELDS[name][0]), name)(*content)
            case _ if name in AS_TEXT:
                return getattr(import_module(AS_TEXT[name]), name)(content)
            case _ if name in AS_ISO_TEXT:
                return getattr(import_module("datetime"), name).fromisoformat(content)
        items = map(self._decode, content)
        return MAPPINGS[name](dict(items)) if name in MAPPINGS else COLLECTIONS[name](items)

    def send(self, word: str, value: Any) -> None:
        """Send an operation's name and its arguments, or `returned` and a result."""
        line = json.dumps([word, self._encode(value)])
        try:
            print(line, file=self._stream, flush=True)
        except OSError as error:
            raise Lost from error

    def answer(self) -> Any:
        """Do what the other process asks until it sends a result. Return that, or raise what it raised."""
        while True:
            try:
                word, data = json.loads(self._stream.readline())
                value = self._decode(data)
            except Exception as error:
                raise Lost from error
            if word == "returned":
                return value
            if word == "raised":
                raise _exception(*value)
            try:
                self.send("returned", self._operations[word](*value))
            except Exception as error:
                self.send_error(error)

    def send_error(self, error: Exception) -> None:
        """Make the other process raise the built-in exception that is closest to this one."""
        kind = next(each for each in type(error).__mro__ if each.__module__ == "builtins")
        self.send("raised", (kind.__name__, str(error)))

    def ask(self, operation: str, *arguments: Any) -> Any:
        """Have the other process do an operation, and return its result."""
        self.send(operation, arguments)
        return self.answer()


def _exception(name: str, text: str) -> BaseException:
    kind = getattr(builtins, name, None)
    if isinstance(kind, type) and issubclass(kind, Exception):
        return kind.__new__(kind, text)  # This skips `__init__`, since some take several arguments.
    return Lost()
