"""An LLVM value with Python's operators. Using it emits instructions; nothing runs."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from llvmlite import ir

Type: TypeAlias = Any
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
# Adding this to a small float32 leaves its nearest integer in the low bits of the sum.
ROUNDER, ROUNDER_BITS = 1.5 * 2**23, 0x4B400000


def integer(size_bytes: int) -> Type:
    return ir.IntType(8 * size_bytes)


def vector(element: Type, count: int) -> Type:
    return ir.VectorType(element, count)


def element_of(kind: Type) -> Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def bits_of(kind: Type) -> int:
    element = element_of(kind)
    width = element.width if isinstance(element, ir.IntType) else {F16: 16, F32: 32, F64: 64}[element]
    return int(width * getattr(kind, "count", 1))


def mangled(kind: Type) -> str:
    """How an intrinsic's name spells a type."""
    element = element_of(kind)
    scalar = f"{'i' if isinstance(element, ir.IntType) else 'f'}{bits_of(element)}"
    return f"v{kind.count}{scalar}" if isinstance(kind, ir.VectorType) else scalar


Operand: TypeAlias = "Value | int | float"


class Value:
    """Integers are signed unless a method says otherwise. A number or a scalar beside a vector fills every lane."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder, self.raw = builder, raw

    @property
    def kind(self) -> Type:
        return self.raw.type

    @property
    def lanes(self) -> int:
        return int(getattr(self.kind, "count", 1))

    @property
    def is_float(self) -> bool:
        return not isinstance(element_of(self.kind), ir.IntType)

    def __bool__(self) -> bool:
        raise TypeError("A generated value is unknown until the kernel runs. Use Emitter.when.")

    def _new(self, raw: Any) -> "Value":
        return Value(self.builder, raw)

    def _with_element(self, element: Type) -> Type:
        return vector(element, self.lanes) if isinstance(self.kind, ir.VectorType) else element

    def like(self, other: Operand) -> "Value":
        if not isinstance(other, Value):
            return self._new(ir.Constant(self.kind, [other] * self.lanes if self.lanes > 1 else other))
        return other.splat(self.lanes) if other.lanes < self.lanes else other

    def _binary(self, on_integers: str, on_floats: str, other: Operand) -> "Value":
        emit = getattr(self.builder, on_floats if self.is_float else on_integers)
        return self._new(emit(self.raw, self.like(other).raw))

    def __add__(self, other: Operand) -> "Value":
        return self._binary("add", "fadd", other)

    def __sub__(self, other: Operand) -> "Value":
        return self._binary("sub", "fsub", other)

    def __mul__(self, other: Operand) -> "Value":
        return self._binary("mul", "fmul", other)

    def __truediv__(self, other: Operand) -> "Value":
        return self._binary("", "fdiv", other)

    def __floordiv__(self, other: Operand) -> "Value":
        """The values must not be negative, here and in `%`."""
        return self._binary("udiv", "", other)

    def __mod__(self, other: Operand) -> "Value":
        return self._binary("urem", "", other)

    def __and__(self, other: Operand) -> "Value":
        return self._binary("and_", "", other)

    def __or__(self, other: Operand) -> "Value":
        return self._binary("or_", "", other)

    def __xor__(self, other: Operand) -> "Value":
        return self._binary("xor", "", other)

    def __lshift__(self, other: Operand) -> "Value":
        return self._binary("shl", "", other)

    def __rshift__(self, other: Operand) -> "Value":
        """Shifts zeros in."""
        return self._binary("lshr", "", other)

    def shift_signed(self, other: Operand) -> "Value":
        return self._binary("ashr", "", other)

    def __neg__(self) -> "Value":
        return self * -1

    def compare(self, relation: str, other: Operand) -> "Value":
        emit = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self._new(emit(relation, self.raw, self.like(other).raw))

    def __lt__(self, other: Operand) -> "Value":
        return self.compare("<", other)

    def __gt__(self, other: Operand) -> "Value":
        return self.compare(">", other)

    def __ge__(self, other: Operand) -> "Value":
        return self.compare(">=", other)

    def equals(self, other: Operand) -> "Value":
        return self.compare("==", other)

    def where(self, condition: "Value", otherwise: Operand) -> "Value":
        return self._new(self.builder.select(condition.raw, self.raw, self.like(otherwise).raw))

    def at_least(self, bound: Operand) -> "Value":
        """NaN stays NaN, here and in `at_most`."""
        return self.like(bound).where(self < bound, self)

    def at_most(self, bound: Operand) -> "Value":
        return self.like(bound).where(self > bound, self)

    def view(self, element: Type) -> "Value":
        """Reads the same bits as elements of another type."""
        count = bits_of(self.kind) // bits_of(element)
        return self._new(self.builder.bitcast(self.raw, vector(element, count) if count > 1 else element))

    def to(self, element: Type, *, signed: bool = True) -> "Value":
        """Converts each lane. Never from a float to an integer."""
        grows = bits_of(element) > bits_of(element_of(self.kind))
        if self.is_float:
            emit = self.builder.fpext if grows else self.builder.fptrunc
        elif element == F32:
            emit = self.builder.sitofp
        else:
            emit = (self.builder.sext if signed else self.builder.zext) if grows else self.builder.trunc
        return self._new(emit(self.raw, self._with_element(element)))

    def lane(self, index: "Value | int") -> "Value":
        return self._new(self.builder.extract_element(self.raw, index.raw if isinstance(index, Value) else I32(index)))

    def with_lane(self, index: int, scalar: "Value") -> "Value":
        return self._new(self.builder.insert_element(self.raw, scalar.raw, I32(index)))

    def shuffle(self, indices: Iterable[int], then: "Value | None" = None) -> "Value":
        """Indices beyond this value's lanes count those of `then`."""
        chosen, second = list(indices), self if then is None else then
        return self._new(self.builder.shuffle_vector(self.raw, second.raw, vector(I32, len(chosen))(chosen)))

    def splat(self, lanes: int) -> "Value":
        return self._new(vector(self.kind, lanes)(ir.Undefined)).with_lane(0, self).shuffle([0] * lanes)

    def call(self, name: str, *others: "Value", result: Type = None) -> "Value":
        """Calls a function or intrinsic with this value first. By default the result has this value's type."""
        arguments = [value.raw for value in (self, *others)]
        module = self.builder.module
        signature = ir.FunctionType(result or self.kind, [argument.type for argument in arguments])
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return self._new(self.builder.call(function, arguments))

    def fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Combines the two halves until one lane is left. LLVM's own float reductions promise no fixed order."""
        if (half := self.lanes // 2) == 1:
            return combine(self.lane(0), self.lane(1))
        return combine(self.shuffle(range(half)), self.shuffle(range(half, 2 * half))).fold(combine)

    def reduce(self, operation: str) -> "Value":
        """Reduces the lanes of an integer vector by "add" or "umax"."""
        return self.call(f"llvm.vector.reduce.{operation}.{mangled(self.kind)}", result=element_of(self.kind))
