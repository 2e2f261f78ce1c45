"""Runs a chat template, which came with a downloaded file, with bounded time and output and no way out."""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from functools import wraps
from typing import Any, Final, NoReturn

from jinja2 import TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from manyslot.slots.errors import RequestError, StartupError

MAX_CHARACTERS: Final = 32 << 20
MAX_STEPS: Final = 1_000_000  # loop turns and calls; a real template takes a few dozen for each message
MAX_CPU_S: Final = 30  # a step can be long, such as a search through the whole chat
MAX_CHARACTERS_MADE: Final = 256 << 20  # over all values of one run, since a template may keep each of them
_MAX_WIDTH: Final = 10_000  # of padding, indentation and a number's digits
_PADDING: Final = frozenset({"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice"})
_WIDE_FORMAT: Final = re.compile(r"[%{][^%{}\s]*(\d{5}|\*)")


@dataclass
class _Spent:
    steps: int = 0
    characters: int = 0
    began_cpu_s: float = field(default_factory=time.thread_time)


_spent: ContextVar[_Spent] = ContextVar("spent")


def _refuse(message: str) -> NoReturn:
    raise RequestError(f"The chat template refused the conversation: {message}")


def _step() -> None:
    spent = _spent.get()
    spent.steps += 1
    if spent.steps > MAX_STEPS:
        raise RequestError(f"The chat template ran for over {MAX_STEPS:,} steps. Send fewer messages, or fix it.")
    if spent.steps % 64 == 0 and time.thread_time() - spent.began_cpu_s > MAX_CPU_S:
        raise RequestError(f"The chat template ran for over {MAX_CPU_S} s. Shorten the chat, or fix it.")


def _check_size(size: int, limit: int = MAX_CHARACTERS) -> None:
    if size > limit:
        raise RequestError(f"The chat template made over {limit:,} characters. Shorten the chat, or fix it.")


def _bounded(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        spent = _spent.get()
        spent.characters += len(value)
        _check_size(len(value))
        _check_size(spent.characters, MAX_CHARACTERS_MADE)
    elif isinstance(value, int):
        _check_size(value.bit_length() // 3, _MAX_WIDTH)
    return value


def _counted(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _step()
        yield item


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


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def run(*arguments: Any, **named: Any) -> Any:
        _check_growth(name, [*arguments, *named.values()])
        return _bounded(function(*arguments, **named))

    return run


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """As in transformers. Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    _check_growth("indent", [indent])
    return json.dumps(value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys)


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training; here it only writes its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Metering(NodeTransformer):
    """Loops, `~` and output have no sandbox hook, so they are routed through filters."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = self._through("_counted", node.iter)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return self._through("_bounded", node)

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [self._through("string", piece) for piece in node.nodes]
        return node

    @staticmethod
    def _through(name: str, node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _join(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        size += len(piece)
        _check_size(size)
        kept.append(piece)
    return "".join(kept)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(_join)  # joins the output of templates, macros and blocks

    def __init__(self) -> None:
        # The optimiser would run filters on constants while compiling, outside any budget.
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[loopcontrols, _GenerationTag]
        )
        self.filters.update(tojson=_to_json, from_json=json.loads, safe=lambda value: value)  # Markup would escape
        self.filters = {name: _guarded(name, function) for name, function in self.filters.items()}
        self.filters.update(_counted=_counted, _bounded=_bounded)
        self.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        del self.globals["lipsum"]

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" and isinstance(right, int):
            _check_size(right, 64)
        elif operator == "%":
            _check_growth("format", [left])
        elif operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(repeated, Sized) and isinstance(times, int):
                    _check_size(len(repeated) * times)
        return _bounded(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        _step()
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        if isinstance(text := getattr(method, "__self__", None), str):
            _check_growth(method.__name__, [text, *arguments])
        return _bounded(super().call(context, function, *arguments, **named))


class SandboxedTemplate:
    def __init__(self, source: str) -> None:
        environment = _Environment()
        _spent.set(_Spent())  # constant output is worked out while compiling
        try:
            tree = _Metering().visit(environment.parse(source))
            self._template = environment.from_string(tree.set_environment(environment))
        except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
            where = f" at line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
            raise StartupError(
                f"The chat template is not valid Jinja{where}: {error}. "
                "Give another with --chat-template or --chat-template-file."
            ) from error

    def render(self, variables: Mapping[str, Any]) -> str:
        _spent.set(_Spent())
        try:
            return self._template.render(variables)
        except RequestError:
            raise
        except Exception as error:  # a template is a program: it can raise anything
            raise RequestError(f"The chat template failed on this conversation: {error}") from error
