"""Memory access and control flow for generated code. Addresses are plain 64-bit integers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from manyslot.native.compiler.value import I8, I32, I64, Operand, Type, Value, bits_of, element_of, vector

CACHE_LINE_BYTES = 64
# Tuning for some Xeons would otherwise split 512-bit vectors in two.
FUNCTION_ATTRIBUTES = 'noinline nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'


class Variable:
    def __init__(self, builder: Any, initial: Value) -> None:
        self._builder, self._initial = builder, initial
        with builder.goto_entry_block():
            self._slot = builder.alloca(initial.kind)
        self.set(initial)

    def get(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    def set(self, value: Operand) -> None:
        self._builder.store(self._initial.like(value).raw, self._slot)


class Emitter:
    """Writes one function, whose parameters are all 64-bit integers."""

    def __init__(self, module: Any, name: str, parameters: int) -> None:
        self.function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * parameters), name)
        set.add(self.function.attributes, FUNCTION_ATTRIBUTES)  # llvmlite's own `add` knows no string attributes
        entry, body = self.function.append_basic_block(), self.function.append_basic_block()
        ir.IRBuilder(entry).branch(body)
        self.builder = ir.IRBuilder(body)
        self.parameters = [Value(self.builder, argument) for argument in self.function.args]

    def finish(self) -> None:
        self.builder.ret_void()

    def subroutine(self, name: str, body: Callable[..., None], *arguments: Value) -> None:
        """Calls a function of its own, with registers of its own. `body(emitter, *parameters)` writes it, once."""
        module = self.builder.module
        if name not in module.globals:
            callee = Emitter(module, name, len(arguments))
            callee.function.linkage = "internal"
            body(callee, *callee.parameters)
            callee.finish()
        self.builder.call(module.globals[name], [argument.raw for argument in arguments])

    def call_address(self, address: Value, *arguments: Value) -> None:
        signature = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
        self.builder.call(self.pointer(address, signature), [argument.raw for argument in arguments])

    def constant(self, number: float, kind: Type = I64) -> Value:
        return Value(self.builder, ir.Constant(kind, None)).like(number)

    def constants(self, numbers: Sequence[int], element: Type) -> Value:
        return Value(self.builder, ir.Constant(vector(element, len(numbers)), list(numbers)))

    def table_entry(self, name: str, table: Sequence[int], index: Value) -> Value:
        """Looks up a 32-bit word in a constant table, of which the module keeps one copy for each name."""
        module = self.builder.module
        if name not in module.globals:
            words = ir.GlobalVariable(module, ir.ArrayType(I32, len(table)), name)
            words.initializer, words.global_constant, words.linkage = words.value_type(list(table)), True, "internal"
        start = Value(self.builder, self.builder.ptrtoint(module.globals[name], I64))
        return self.load(start + index.to(I64, signed=False) * 4, I32)

    def variable(self, initial: Value | int) -> Variable:
        return Variable(self.builder, initial if isinstance(initial, Value) else self.constant(initial))

    def stack(self, size_bytes: int) -> Value:
        """The address of uninitialised memory that lasts until the function returns."""
        with self.builder.goto_entry_block():
            slot = self.builder.alloca(ir.ArrayType(I8, size_bytes))
            slot.align = CACHE_LINE_BYTES
        return Value(self.builder, self.builder.ptrtoint(slot, I64))

    def pointer(self, address: Value, kind: Type) -> Any:
        return self.builder.inttoptr(address.raw, kind.as_pointer())

    def load(self, address: Value, kind: Type = I64) -> Value:
        return Value(self.builder, self.builder.load(self.pointer(address, kind), align=bits_of(element_of(kind)) // 8))

    def store(self, address: Value, value: Value) -> None:
        self.builder.store(value.raw, self.pointer(address, value.kind), align=1)

    def fields(self, address: Value, record: Any) -> Any:
        """Loads a NamedTuple of 64-bit integers."""
        return record(*(self.load(address + 8 * index) for index in range(len(record._fields))))

    def store_fields(self, address: Value, record: Sequence[Value]) -> None:
        for index, content in enumerate(record):
            self.store(address + 8 * index, content)

    def atomic(self, operation: str, address: Value, operand: Value | int) -> Value:
        """Changes a word, and returns what was there before."""
        pointer = self.pointer(address, I64)
        return Value(self.builder, self.builder.atomic_rmw(operation, pointer, address.like(operand).raw, "seq_cst"))

    @contextmanager
    def when_last(self, counter_at: Value, done: Value | int, awaited: Value) -> Iterator[None]:
        """Runs in the one worker whose `done` completes the count. It sees all that the others wrote before theirs."""
        with self.when((self.atomic("add", counter_at, done) + done).equals(awaited)):
            self.store(counter_at, self.constant(0))
            yield

    def prefetch(self, address: Value, *, to_write: bool = False, level: int = 1) -> None:
        """Into the cache of that level. Never faults."""
        intent, data = self.constant(int(to_write), I32), self.constant(1, I32)
        pointer = Value(self.builder, self.pointer(address, I8))
        pointer.call("llvm.prefetch.p0", intent, self.constant(4 - level, I32), data, result=ir.VoidType())

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """An endless loop. It yields `leave_if`."""
        top, after = self.function.append_basic_block(), self.function.append_basic_block()

        def leave_if(condition: Value) -> None:
            rest = self.function.append_basic_block()
            self.builder.cbranch(condition.raw, after, rest)
            self.builder.position_at_end(rest)

        self.builder.branch(top)
        self.builder.position_at_end(top)
        yield leave_if
        self.builder.branch(top)
        self.builder.position_at_end(after)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        counter = self.variable(start)
        with self.when(counter.get() < stop), self.repeat() as leave_if:
            index = counter.get()
            yield index
            counter.set(index + step)
            leave_if(counter.get() >= stop)

    def each_case(self, selector: Value, cases: range) -> Iterator[int]:
        """What the caller emits for each case runs when `selector` has that value."""
        after = self.function.append_basic_block()
        switch = self.builder.switch(selector.raw, after)
        for case in cases:
            block = self.function.append_basic_block()
            switch.add_case(case, block)
            self.builder.position_at_end(block)
            yield case
            self.builder.branch(after)
        self.builder.position_at_end(after)
