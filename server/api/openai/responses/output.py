"""Builds a response's output items from a reply's pieces, and tells of each step in an event."""

from collections.abc import Iterator, Sequence
from typing import Any

import orjson

from manyslot.server.api.llamacpp.reply import probabilities_json
from manyslot.server.api.openai.responses.conversation import packed_thoughts
from manyslot.server.api.openai.responses.tools import ClientTool, Toolbox
from manyslot.server.chat.parser import Delta, Part, is_json_object, random_id
from manyslot.server.generation.detokeniser import Pieces
from manyslot.server.generation.options import Options
from manyslot.server.http.responses import Json
from manyslot.slots.events import Token


class _Item:
    """`fields` is the item as of now. Each event must be written before the next is asked for, since they share it."""

    part: Part

    def __init__(self, index: int, id_prefix: str, **fields: Any) -> None:
        self.fields: Json = {"id": f"{id_prefix}_{random_id()}", "status": "in_progress", **fields}
        self._index = index
        self._texts: list[str] = []

    def open(self) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": self._index, "item": self.fields}

    def add(self, text: str, tokens: Sequence[Token]) -> Iterator[Json]:
        raise NotImplementedError

    def close(self, is_cut: bool) -> Iterator[Json]:
        self.fields["status"] = "incomplete" if is_cut else "completed"
        yield {"type": "response.output_item.done", "output_index": self._index, "item": self.fields}

    def _event(self, kind: str, **content: Any) -> Json:
        return {"type": f"response.{kind}", "item_id": self.fields["id"], "output_index": self._index, **content}


class _Reasoning(_Item):
    part = Part.REASONING

    def __init__(self, index: int, is_packed: bool) -> None:
        super().__init__(index, "rs", type="reasoning", summary=[], content=[])
        self._is_packed = is_packed

    def open(self) -> Iterator[Json]:
        yield from super().open()
        yield self._event("content_part.added", content_index=0, part={"type": "reasoning_text", "text": ""})

    def add(self, text: str, tokens: Sequence[Token]) -> Iterator[Json]:
        self._texts.append(text)
        yield self._event("reasoning_text.delta", content_index=0, delta=text)

    def close(self, is_cut: bool) -> Iterator[Json]:
        part = {"type": "reasoning_text", "text": (text := "".join(self._texts))}
        self.fields["content"] = [part]
        if self._is_packed:
            self.fields["encrypted_content"] = packed_thoughts(text)
        yield self._event("reasoning_text.done", content_index=0, text=text)
        yield self._event("content_part.done", content_index=0, part=part)
        yield from super().close(is_cut)


class _Message(_Item):
    part = Part.CONTENT

    def __init__(self, index: int, pieces: Pieces, options: Options) -> None:
        super().__init__(index, "msg", type="message", role="assistant", content=[])
        self._pieces, self._sampling = pieces, options.sampling
        self._scores: list[bytes] = []  # each token's JSON, which four later events repeat

    def open(self) -> Iterator[Json]:
        yield from super().open()
        yield self._event("content_part.added", content_index=0, part=self._part(""))

    def add(self, text: str, tokens: Sequence[Token]) -> Iterator[Json]:
        self._texts.append(text)
        scores: Any = []
        if tokens and self._sampling.n_probs is not None:
            scores = probabilities_json(tokens, self._pieces, self._sampling.post_sampling_probs)
            self._scores.append(orjson.dumps(scores)[1:-1])
        yield self._event("output_text.delta", content_index=0, delta=text, logprobs=scores)

    def close(self, is_cut: bool) -> Iterator[Json]:
        part = self._part("".join(self._texts))
        self.fields["content"] = [part]
        yield self._event("output_text.done", content_index=0, text=part["text"], logprobs=part["logprobs"])
        yield self._event("content_part.done", content_index=0, part=part)
        yield from super().close(is_cut)

    def _part(self, text: str) -> Json:
        scores = orjson.Fragment(b"[%b]" % b",".join(filter(None, self._scores)))
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": scores}


class _Call(_Item):
    """Only a function's arguments stream. Those of the other kinds must be whole before they can be read."""

    part = Part.ARGUMENTS

    def __init__(self, index: int, call_id: str, tool: ClientTool) -> None:
        named = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        if tool.kind == "function":
            super().__init__(index, "fc", type="function_call", call_id=call_id, **named, arguments="")
        elif tool.kind == "custom":
            super().__init__(index, "ctc", type="custom_tool_call", call_id=call_id, **named, input="")
        else:
            super().__init__(index, "tsc", type="tool_search_call", call_id=call_id, execution="client", arguments={})
        self._tool = tool

    def add(self, text: str, tokens: Sequence[Token]) -> Iterator[Json]:
        self._texts.append(text)
        if self._tool.kind == "function":
            yield self._event("function_call_arguments.delta", delta=text)

    def close(self, is_cut: bool) -> Iterator[Json]:
        is_whole = is_json_object(text := "".join(self._texts))
        if self._tool.kind == "function":
            self.fields["arguments"] = text
            yield self._event("function_call_arguments.done", name=self._tool.name, arguments=text)
        elif self._tool.kind == "custom":
            given = orjson.loads(text).get("input") if is_whole else None
            self.fields["input"] = given if isinstance(given, str) else ""
            yield self._event("custom_tool_call_input.delta", delta=self.fields["input"])
            yield self._event("custom_tool_call_input.done", input=self.fields["input"])
        elif is_whole:
            self.fields["arguments"] = orjson.Fragment(text)
        yield from super().close(is_cut or not is_whole)


class Output:
    """Each item is done before the next is added."""

    def __init__(self, options: Options, toolbox: Toolbox, pieces: Pieces, packs_thoughts: bool) -> None:
        self.items: list[Json] = []
        self.reasoning_tokens = 0
        self._options, self._toolbox, self._pieces, self._packs_thoughts = options, toolbox, pieces, packs_thoughts
        self._parser = options.reply_syntax.parser()
        self._open: _Item | None = None
        self._held: list[Token] = []  # the parser has given nothing for them yet

    def add(self, text: str, tokens: Sequence[Token]) -> Iterator[Json]:
        self._held += tokens
        yield from self._events(self._parser.read(text))

    def close(self, is_cut: bool) -> Iterator[Json]:
        yield from self._events(self._parser.read("", last=True))
        if self._open:
            yield from self._open.close(is_cut)

    def _events(self, deltas: list[Delta]) -> Iterator[Json]:
        for delta in deltas:
            if self._open is None or delta.part is not self._open.part:
                if self._open:
                    yield from self._open.close(is_cut=False)
                if delta.part is not Part.REASONING:
                    self._drop_markers_before(delta.text)
                self._open = self._item(delta)
                self.items.append(self._open.fields)
                yield from self._open.open()
            tokens, self._held = self._held, []
            self.reasoning_tokens += len(tokens) if delta.part is Part.REASONING else 0
            if delta.part is not Part.CALL:
                yield from self._open.add(delta.text, tokens)

    def _drop_markers_before(self, text: str) -> None:
        """Keeps the held tokens that spell an item's first text. Those before them ended the last item."""
        first, bytes_left = len(self._held), len(text.encode())
        while first and bytes_left > 0:
            first -= 1
            bytes_left -= len(self._pieces[self._held[first].token])
        del self._held[:first]

    def _item(self, first: Delta) -> _Item:
        index = len(self.items)
        if first.part is Part.REASONING:
            return _Reasoning(index, self._packs_thoughts)
        if first.part is Part.CONTENT:
            return _Message(index, self._pieces, self._options)
        return _Call(index, first.call_id, self._toolbox[first.text])
