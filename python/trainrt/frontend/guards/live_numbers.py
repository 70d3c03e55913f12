"""Lets a Python number change from call to call without a new trace.

A variable that keeps changing is traced once more, with a LiveNumber as its value. A tape records
the arithmetic on it, each decision that depends on it, the graph's constants that are computed from
it, and what the code stores in it. Later calls replay the tape, and run none of the user's code.

A LiveNumber is no subclass of float, so its value gets out only through its methods, which record
that. Code can still tell it from a number by its type. So a tape is used only if a trace with plain
numbers takes the same branches, and gives the same graph, constants and stored values.
"""

import math
import operator
import struct
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from trainrt.frontend.guards.variables import Variable
from trainrt.frontend.sizes import SymbolicSize
from trainrt.frontend.values import ConstantSource, Traceable
from trainrt.runtime import Guards
from trainrt.runtime.constants import constant_offsets

_INTEGERS = frozenset({int, np.int32, np.int64})
NUMBER_TYPES = _INTEGERS | {float, np.float32, np.float64}
_OPERANDS = NUMBER_TYPES | {bool}
REPLAY_ERRORS = (ArithmeticError, AttributeError, IndexError, TypeError, ValueError, struct.error)


class TapeAbandoned(BaseException):
    """The code used a LiveNumber in a way that a tape can't follow."""


class _Instruction(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[int, ...]  # registers
    register: int  # for the result
    result_type: type
    is_decision: bool  # the result must be the recorded one, which stays in the register


@dataclass(slots=True)
class Replay:
    inputs: list[Any]  # the variables' values
    constants: NDArray[np.uint8]
    stores: list[tuple[Variable, Any, Any]]  # each with its old and its new value


class Tape:
    """What one trace did with the numbers in `variables`, which are the first registers."""

    def __init__(self, variables: Sequence[Variable], functions: Iterable[Variable]) -> None:
        """`functions` are the variables that hold a function of the math module."""
        self.is_recording = False
        self.constant_registers: dict[int, int] = {}  # by index in the graph's constants
        self._variables = variables
        self._readers = [variable.make_reader() for variable in variables]
        self._registers = [read() for read in self._readers]
        self._instructions: list[_Instruction] = []
        self._stores: list[tuple[int, int]] = []  # a variable's index, and a register
        # Each variable, with its own value and the proxy that replaces it.
        self._substitutes: list[tuple[Variable, Any, Any]] = [
            (variable, self._registers[index], self._make_proxy(index))
            for index, variable in enumerate(variables)
        ]
        for variable in functions:
            function = variable.get_value()
            self._substitutes.append((variable, function, _lift_function(function)))
        self._destinations: list[tuple[Callable[..., None], int, int]] = []  # offset, register
        self._latest: Replay

    @contextmanager
    def substitute_proxies(self) -> Iterator[None]:
        """Afterwards the variables have their own values again."""
        try:
            for variable, _, proxy in self._substitutes:
                variable.set_value(proxy)
            yield
        finally:
            for variable, value, _ in self._substitutes:
                variable.set_value(value)

    def record_stores(self) -> None:
        """Records what the code assigned to the variables, and undoes it."""
        for index, variable in enumerate(self._variables):
            value, proxy = variable.get_value(), self._substitutes[index][2]
            if value is not proxy:
                self._stores.append((index, self.get_register(value)))
                variable.set_value(proxy)

    def relax_guards(self, guards: Guards) -> None:
        """Where `guards` saw a proxy, they accept any number of its type."""
        for _, value, proxy in self._substitutes:
            guards.accept_instead(proxy, type(value) if type(value) in NUMBER_TYPES else value)

    def bind_constants(self, constants: Sequence[NDArray[Any]], packed: NDArray[Any]) -> None:
        offsets = constant_offsets(constants)
        # struct rejects a number out of range, where a cast would wrap it.
        self._destinations = [
            (struct.Struct(constants[index].dtype.char).pack_into, offsets[index], register)
            for index, register in self.constant_registers.items()
        ]
        self._latest = self._make_replay(self._registers, packed)

    def get_recorded_replay(self) -> Replay:
        return self._latest

    def replay(self) -> Replay | None:
        """None if the variables' present values would take the code along another path."""
        try:
            latest, inputs = self._latest, [read() for read in self._readers]
            if all(map(operator.is_, inputs, latest.inputs)):  # noqa: B912
                return latest
            registers = inputs + self._registers[len(inputs) :]
            for function, operands, register, result_type, is_decision in self._instructions:
                result = function(*[registers[index] for index in operands])
                if type(result) is not result_type or (
                    is_decision and result != registers[register]
                ):
                    return None
                registers[register] = result
            self._latest = latest = self._make_replay(registers, latest.constants)
        except REPLAY_ERRORS:  # a trace raises it where it belongs
            return None
        return latest

    def apply(self, function: Callable[..., Any], *operands: Any, is_decision: bool = False) -> Any:
        """Calls `function` on numbers and proxies. A result that is no number is a decision."""
        result = function(*map(_get_number, operands))
        if not self.is_recording:
            return result
        registers = tuple(map(self.get_register, operands))
        if isinstance(result, np.ndarray):
            self.abandon()  # the code could write to it
        is_decision = is_decision or type(result) not in NUMBER_TYPES
        register = len(self._registers)
        self._registers.append(result)
        self._instructions.append(
            _Instruction(function, registers, register, type(result), is_decision)
        )
        return result if is_decision else self._make_proxy(register)

    def get_register(self, operand: Any) -> int:
        if issubclass(type(operand), LiveNumber) and operand.tape is self:
            return operand.register  # type: ignore[no-any-return]
        if type(_get_number(operand)) not in _OPERANDS:
            self.abandon()
        self._registers.append(_get_number(operand))
        return len(self._registers) - 1

    def abandon(self) -> NoReturn:
        raise TapeAbandoned

    def _make_proxy(self, register: int) -> LiveNumber:
        number = self._registers[register]
        return (LiveInteger if type(number) in _INTEGERS else LiveNumber)(self, register, number)

    def _make_replay(self, registers: list[Any], packed: NDArray[np.uint8]) -> Replay:
        if self._destinations:
            packed = packed.copy()  # another thread's call, or a pullback, may still read it
        for write, offset, register in self._destinations:
            write(packed, offset, registers[register])
        stores = [(self._variables[i], registers[i], registers[new]) for i, new in self._stores]
        return Replay(registers[: len(self._variables)], packed, stores)


class LiveNumber(ConstantSource):
    __slots__ = ("number", "register", "tape")

    def __init__(self, tape: Tape, register: int, number: Any) -> None:
        self.tape, self.register, self.number = tape, register, number

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.number)

    def bind_constant(self, index: int) -> Any:
        if self.tape.is_recording:
            self.tape.constant_registers[index] = self.register
        return self.number

    def pin_number(self) -> Any:
        """The number itself, so the tape holds for no other."""
        self.tape.apply(repr, self)
        return self.number

    def __hash__(self) -> int:
        # As a key it could stay in a compiled cache, from which nothing could remove it.
        return self.tape.abandon() if self.tape.is_recording else hash(self.number)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[Any]:
        return np.array(self.pin_number(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and not options and all(map(_is_operand, inputs)):
            return self.tape.apply(ufunc, *inputs)
        return getattr(ufunc, method)(*map(_pin_number, inputs), **options)

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        if options or not all(map(_is_operand, inputs)):
            self.tape.abandon()
        return self.tape.apply(function, *inputs)

    def __getattr__(self, name: str) -> Any:
        getattr(self.number, name)  # merely asking for what a number lacks pins nothing
        return getattr(self.pin_number(), name)


class LiveInteger(LiveNumber):
    __slots__ = ()

    def __index__(self) -> int:
        return int(self.pin_number())


def is_math_function(item: Any) -> bool:
    return type(item) is types.BuiltinFunctionType and item.__self__ is math


def _is_live(item: Any) -> bool:
    return issubclass(type(item), LiveNumber)


def _is_operand(item: Any) -> bool:
    return type(item) in _OPERANDS or _is_live(item) or type(item) is SymbolicSize


def _get_number(item: Any) -> Any:
    if type(item) is SymbolicSize:
        return int(item)
    return item.number if _is_live(item) else item


def _pin_number(item: Any) -> Any:
    return item.pin_number() if _is_live(item) else item


def _lift_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled function would convert a proxy to a float, and so pin it."""

    def call_function(*operands: Any, **options: Any) -> Any:
        proxy = next(filter(_is_live, operands), None)
        if proxy is None or options or not all(map(_is_operand, operands)):
            return function(*operands, **options)
        return proxy.tape.apply(function, *operands)

    return call_function


def _make_operator(function: Callable[..., Any], *, is_reflected: bool = False) -> Any:
    def apply_operator(self: LiveNumber, *others: Any) -> Any:
        operands = [*others, self] if is_reflected else [self, *others]
        if all(map(_is_operand, others)):
            return self.tape.apply(function, *operands)
        if issubclass(type(others[0]), Traceable):  # its own method takes it from here
            return NotImplemented
        return function(*map(_pin_number, operands))

    return apply_operator


def _make_conversion(function: Callable[..., Any]) -> Any:
    """Python requires a result of the exact type from these methods."""

    def convert_number(self: LiveNumber, *arguments: Any) -> Any:
        if function is float or arguments:  # == would take -0.0 for 0.0
            return function(self.pin_number(), *arguments)
        return self.tape.apply(function, self, is_decision=True)

    return convert_number


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():
    _function = getattr(operator, f"__{_name}__")
    setattr(LiveNumber, f"__{_name}__", _make_operator(_function))
    setattr(LiveNumber, f"__r{_name}__", _make_operator(_function, is_reflected=True))
for _name in "neg pos abs invert eq ne lt le gt ge".split():
    setattr(LiveNumber, f"__{_name}__", _make_operator(getattr(operator, _name)))
for _function in round, divmod, math.trunc, math.floor, math.ceil:
    setattr(LiveNumber, f"__{_function.__name__}__", _make_operator(_function))
for _function in bool, int, float, repr, str, format:
    setattr(LiveNumber, f"__{_function.__name__}__", _make_conversion(_function))
