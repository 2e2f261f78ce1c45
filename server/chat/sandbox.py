"""Runs a chat template, which came with a downloaded file, with bounded time and output and no way out."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from itertools import chain, compress, repeat
from types import BuiltinMethodType
from typing import Any, Final, NoReturn

from jinja2 import TemplateSyntaxError, Undefined, UndefinedError, nodes
from jinja2.ext import Extension, do, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from manyslot.native.errors import StartupError
from manyslot.server.chat.escaping import as_ascii
from manyslot.slots.errors import RequestError

MAX_CHARACTERS: Final = 64 << 20  # in one value; a template that escapes a whole body makes it several times longer
MAX_CHARACTERS_HELD: Final = 256 << 20  # over all values that one run may still hold
BASE_OPERATIONS: Final = 1_000_000  # an operation is a loop's turn or a call
MAX_OPERATIONS: Final = 50_000_000
# For a template whose operations are each long, such as searches of the whole chat. Real ones take a microsecond.
CPU_S_PER_OPERATION: Final = 30e-6
MAX_CPU_S: Final = 300
_OPERATIONS_PER_MESSAGE: Final = 2_000  # a few dozen, for each rewrite of the history that is tried
_OPERATIONS_PER_PAIR: Final = 4  # some templates search all messages for each one
_OPERATIONS_PER_CHECK: Final = 256
_LARGE: Final = 1024  # characters; a smaller value counts for the whole run, which is cheaper than following it
_SWEEP_CHARACTERS: Final = 4 << 20
_MAX_WIDTH: Final = 10_000  # of padding, indentation and a number's digits
_PADDING: Final = frozenset({"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice"})
_GROWING: Final = _PADDING | {"replace", "join", "format"}
_WIDE_FORMAT: Final = re.compile(r"[%{][^%{}\s]*(\d{5}|\*)")
_SEQUENCES: Final = (str, list, tuple)
_DICT_ATTRIBUTES: Final = frozenset(dir(dict))
# Attributes that are safe without Jinja's checks, which cost more than all else in an operation. `format` is not.
_SAFE_ATTRIBUTES: Final[Mapping[type, frozenset[str]]] = {
    dict: frozenset({"get", "items", "keys", "values"}),
    str: frozenset({"strip", "lstrip", "rstrip", "split", "startswith", "endswith", "replace"}),
    LoopContext: frozenset({"index", "index0", "first", "last"}),
}
# llama.cpp's Jinja takes these methods as filters too.
_METHOD_FILTERS: Final = (
    *("strip", "lstrip", "rstrip", "split", "rsplit", "startswith", "endswith"),
    *("get", "keys", "values", "append", "pop"),
)


class RenderLimits:
    """Bounds what a template spends on one request. The allowance follows from the request, never from the load."""

    def __init__(self, messages: int = 0) -> None:
        wanted = BASE_OPERATIONS + _OPERATIONS_PER_MESSAGE * messages + _OPERATIONS_PER_PAIR * messages**2
        allowed = min(wanted, MAX_OPERATIONS)
        # Yields True for each operation that is left, and then raises. Loops draw on it without running any Python.
        self.operations: Iterator[bool] = chain.from_iterable(_instalments(allowed, time.thread_time()))
        self.forget_values()

    def forget_values(self) -> None:
        self._large: dict[int, Sized] = {}  # by id
        self._small_characters = self._large_characters = 0
        self._next_sweep = _SWEEP_CHARACTERS

    def count_made(self, value: Sized) -> None:
        if (size := _size_of(value)) < _LARGE:
            self._small_characters += size
        elif id(value) not in self._large:
            _check_size(size)
            self._large[id(value)] = value
            self._large_characters += size
        if self._small_characters + self._large_characters > self._next_sweep:
            self._sweep()

    def count_growth(self, size: int) -> None:
        """A list is about to grow in place."""
        self._small_characters += size
        _check_size(self._small_characters)

    def _sweep(self) -> None:
        """Stops counting what the template has let go: some build the prompt by adding each turn to one string."""
        self._large[0] = [None]  # held by nobody else, to show what the reference count of such a value is
        references = {key: sys.getrefcount(value) for key, value in self._large.items()}
        self._large = {key: value for key, value in self._large.items() if references[key] > references[0]}
        self._large_characters = sum(map(_size_of, self._large.values()))
        held = self._small_characters + self._large_characters
        _check_size(held, MAX_CHARACTERS_HELD)
        self._next_sweep = held + _SWEEP_CHARACTERS


def _size_of(value: Sized) -> int:
    """The size is in characters. An item of a list counts as the eight bytes of its pointer."""
    return len(value) * (1 if isinstance(value, str) else 8)


def _check_size(size: int, limit: int = MAX_CHARACTERS) -> None:
    if size > limit:
        raise RequestError(f"The chat template made over {limit:,} characters. Shorten the chat, or fix it.")


def _instalments(operations: int, began_cpu_s: float) -> Iterator[Iterator[bool]]:
    allowed_s = min(operations * CPU_S_PER_OPERATION, MAX_CPU_S)
    for _ in range(0, operations, _OPERATIONS_PER_CHECK):
        yield repeat(True, _OPERATIONS_PER_CHECK)
        if time.thread_time() - began_cpu_s > allowed_s:
            raise RequestError(f"The chat template ran for over {allowed_s:.0f} s. Shorten the chat, or fix it.")
    raise RequestError(f"The chat template ran for over {operations:,} steps. Send fewer messages, or fix it.")


_limits: ContextVar[RenderLimits] = ContextVar("limits")


class Refusal(RequestError):
    """The template does not take the conversation in this form. Unlike a passed limit, a rewrite may cure it."""


def _refuse(message: str) -> NoReturn:
    raise Refusal(f"The chat template refused the conversation: {message}")


def _bounded(value: Any) -> Any:
    if isinstance(value, _SEQUENCES):
        _limits.get().count_made(value)
    elif isinstance(value, int):
        _check_size(value.bit_length() // 3, _MAX_WIDTH)
    return value


def _written(value: Any) -> Any:
    return value if type(value) is str else _bounded(str(value))


def _counted(items: Iterable[Any]) -> Iterator[Any]:
    return compress(items, _limits.get().operations)


def _check_growth(name: str, arguments: list[Any]) -> None:
    """Refuses, before it allocates, a string operation whose result dwarfs its arguments."""
    texts = [argument for argument in arguments if isinstance(argument, str)]
    if name in _PADDING:
        _check_size(max((width for width in arguments if isinstance(width, int)), default=0), _MAX_WIDTH)
    elif name == "replace" and len(texts) == 3:
        _check_size(texts[0].count(texts[1]) * len(texts[2]))
    elif name == "join" and texts:
        parts = [part for parts in arguments if isinstance(parts, list | tuple) for part in parts]
        _check_size(len(texts[-1]) * len(parts) + sum(len(part) for part in parts if isinstance(part, str)))
    elif name == "format" and texts and _WIDE_FORMAT.search(texts[0]):
        _check_size(_MAX_WIDTH + 1, _MAX_WIDTH)


def _sum(left: Any, right: Any) -> Any:
    """As in llama.cpp, adding nothing to a text leaves the text. Templates that were written for it rely on that."""
    try:
        return left + right
    except (TypeError, UndefinedError):
        for text, other in ((left, right), (right, left)):
            if isinstance(text, str) and (other is None or isinstance(other, Undefined)):
                return text
        raise


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    may_grow = name in _GROWING

    @wraps(function)
    def run(*arguments: Any, **named: Any) -> Any:
        if may_grow:
            _check_growth(name, [*arguments, *named.values()])
        return _bounded(function(*arguments, **named))

    return run


def _as_filter(method: str) -> Callable[..., Any]:
    return lambda value, *arguments: getattr(value, method)(*arguments)


def _as_list(value: Any) -> list[Any]:
    """Filters such as `map` give a list in llama.cpp, and a generator here."""
    if not isinstance(value, Iterator):
        raise TypeError(f"{type(value).__name__} has no JSON")
    return list(value)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Writes JSON as transformers does. Jinja's filter escapes HTML and sorts keys, which no model was trained on."""
    _check_growth("indent", [indent])
    text = json.dumps(
        value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys, default=_as_list
    )
    return as_ascii(text) if ensure_ascii else text


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training; here it only writes its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Metering(NodeTransformer):
    """Loops, `~` and output have no sandbox hook, so they are routed through filters."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        _break_when_idle(node)
        self.generic_visit(node)
        node.iter = self._through("_counted", node.iter)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return self._through("_bounded", node)

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [self._through("_written", piece) for piece in node.nodes]
        return node

    @staticmethod
    def _through(name: str, node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _break_when_idle(loop: nodes.For) -> None:
    """Ends a loop of the form `for ...: if not search.found: ...` at its first turn that does nothing.

    Plain Jinja has no `break`, so templates search this way, once for each message: the time is quadratic. A turn
    that does nothing cannot change the flag, so no later turn would do anything either.
    """
    if loop.test or loop.else_ or len(loop.body) != 1 or not isinstance(branch := loop.body[0], nodes.If):
        return
    flag = branch.test
    while isinstance(flag, nodes.Not | nodes.Getattr):
        flag = flag.node
    changing = {name.name for name in (loop.target, *loop.target.find_all(nodes.Name)) if isinstance(name, nodes.Name)}
    if not isinstance(flag, nodes.Name) or flag.name in {"loop", *changing}:
        return
    if not branch.body:
        branch.body = [nodes.Break(lineno=branch.lineno)]
    elif not branch.elif_ and not branch.else_:
        branch.else_ = [nodes.Break(lineno=branch.lineno)]


def _join(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        size += len(piece)
        _check_size(size)
        kept.append(piece)
    return "".join(kept)


class _Environment(SandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(_join)  # joins the output of templates, macros and blocks

    def __init__(self) -> None:
        # The optimiser would run filters on constants while compiling, outside any limit.
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[loopcontrols, do, _GenerationTag]
        )
        self.filters.update(tojson=_to_json, from_json=json.loads, safe=lambda value: value)  # Markup would escape
        self.filters.update({method: _as_filter(method) for method in _METHOD_FILTERS})
        self.filters = {name: _guarded(name, function) for name, function in self.filters.items()}
        self.filters.update(_counted=_counted, _bounded=_bounded, _written=_written)
        self.globals.update(
            raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form), tojson=_to_json
        )
        del self.globals["lipsum"]

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _SAFE_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        if kind is Namespace and not attribute.startswith("_"):  # it holds only what the template has put there
            try:
                return getattr(obj, attribute)
            except AttributeError:
                return self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+":
            return _bounded(_sum(left, right))
        if operator == "**" and isinstance(right, int):
            _check_size(right, 64)
        elif operator == "%":
            _check_growth("format", [left])
        elif operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(repeated, Sized) and isinstance(times, int):
                    _check_size(_size_of(repeated) * times)
        return _bounded(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        next(_limits.get().operations)
        is_built_in = type(function) is BuiltinMethodType
        method = function if is_built_in else getattr(function, "__wrapped__", function)  # the sandbox wraps format
        owner = getattr(method, "__self__", None)
        if isinstance(owner, str) and method.__name__ in _GROWING:
            _check_growth(method.__name__, [owner, *arguments])
        elif isinstance(owner, list) and method.__name__ == "extend":
            arguments = tuple(map(list, arguments))
            _limits.get().count_growth(sum(map(_size_of, arguments)))
        if is_built_in:
            named.pop("_loop_vars", None)  # Jinja passes these two for callables that take its context
            named.pop("_block_vars", None)
            return _bounded(function(*arguments, **named))
        return _bounded(super().call(context, function, *arguments, **named))


class SandboxedTemplate:
    def __init__(self, source: str) -> None:
        environment = _Environment()
        _limits.set(RenderLimits())  # constant output is worked out while compiling
        try:
            tree = _Metering().visit(environment.parse(source))
            self._template = environment.from_string(tree.set_environment(environment))
        except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
            where = f" at line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
            raise StartupError(
                f"The chat template is not valid Jinja{where}: {error}. "
                "Give another with --chat-template or --chat-template-file."
            ) from error

    def render(self, variables: Mapping[str, Any], limits: RenderLimits) -> str:
        """The template may change the lists and dicts in `variables`: give it copies."""
        _limits.set(limits)
        try:
            return self._template.render(variables)
        except RequestError:
            raise
        except Exception as error:  # a template is a program: it can raise anything
            raise Refusal(f"The chat template failed on this conversation: {error}") from error
        finally:
            limits.forget_values()
