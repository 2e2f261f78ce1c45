"""Some templates list the tools and leave earlier calls out. The server writes those, as the models were trained to."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, Final

Function = dict[str, Any]  # a call's name and arguments
CallWriter = Callable[[Sequence[Function]], str]


def _lfm(calls: Sequence[Function]) -> str:
    def written(call: Function) -> str:
        arguments = given if isinstance(given := call["arguments"], dict) else {"arguments": given}
        pairs = (f"{key}={_python(value)}" for key, value in arguments.items())
        return f"{call['name']}({', '.join(pairs)})"

    return f"<|tool_call_start|>[{', '.join(map(written, calls))}]<|tool_call_end|>"


def _python(value: object) -> str:
    return repr(value) if isinstance(value, bool | None) else json.dumps(value, ensure_ascii=False)


def _granite(calls: Sequence[Function]) -> str:
    return "<|tool_call|>" + json.dumps(calls, ensure_ascii=False)


_WRITERS: Final = {
    r"List of tools: (<\|tool_list_start\|>)?\[": _lfm,
    r"<\|tool_call\|> followed by a JSON list": _granite,
}


def call_writer(template: str) -> CallWriter | None:
    """LFM2 and Granite 3 are known by the words with which their templates offer tools."""
    return next((write for sign, write in _WRITERS.items() if re.search(sign, template)), None)
