"""The soak test's requests, in every dialect. A request's number decides all of it, so it can be asked again alone."""

from collections.abc import Iterator
from random import Random
from string import ascii_lowercase
from typing import Any, Final, NamedTuple

from manyslot.bench.load.client import Endpoint, Exchange, post
from manyslot.bench.load.replies import Response
from manyslot.server.generation.choice import MAX_UNREAD_UPDATES
from manyslot.server.http.body import MAX_BODY_BYTES

SYSTEM_PROMPTS: Final = 6
TEXT_FIELDS: Final = ("content", "text", "generated_text")
BAD_BODIES: Final = (
    b"",
    b"{",
    b"[]",
    b'{"prompt": 7.5, "inputs": 7, "messages": 7, "text": 7}',
    b"[" * 5000,
    b"\xff\0",
)
TOOL: Final = {
    "name": "find",
    "parameters": {"properties": {"name": {"type": "string", "pattern": "^(?!-)[a-z]+$"}}, "required": ["name"]},
}
LAZY_GRAMMAR: Final = {
    "grammar": "root ::= [^~]*",
    "grammar_lazy": True,
    "grammar_triggers": [{"type": 2, "value": "([a-z ]+)[({]"}],
}


class Strain(NamedTuple):
    """A request at or past a limit. Beside `statuses`, a full server may always answer 503."""

    route: str
    body: dict[str, Any]
    statuses: tuple[int, ...] = (200,)
    header_bytes: int = 0
    unread_seconds: float = 0.0
    hangs_up: bool = False

    def exchange(self, endpoint: Endpoint) -> Exchange:
        first_line, _, rest = post(endpoint, self.route, self.body).message.partition(b"\r\n")
        exchange = Exchange(endpoint, b"%b\r\nX-Padding: %b\r\n%b" % (first_line, b"z" * self.header_bytes, rest))
        exchange.unread_seconds = self.unread_seconds
        return exchange


def strains(random: Random) -> dict[str, Strain]:
    endless = {"prompt": "a", "ignore_eos": True}
    # The grammar decides which token completes the stop string: one near the event that overflows the stream.
    run = random.randrange(MAX_UNREAD_UPDATES, MAX_UNREAD_UPDATES + 400)
    late_stop = {"grammar": f'root ::= "~"{{{run}}} "!" "~"*', "stop": ["!"], "n_probs": 16, "stream": True}
    slot = f"/slots/{random.randrange(4)}?action="
    return {
        "endless probabilities": Strain("/completion", {"prompt": ["a"] * 150, "n_probs": 1024}, (400,)),
        "many probabilities": Strain("/completion", endless | {"n_probs": 128, "n_predict": 200}),
        "an unread stream": Strain("/completion", endless | late_stop, unread_seconds=120),
        "many embeddings": Strain("/v1/embeddings", {"input": ["a"] * 256}),
        "many messages": Strain("/apply-template", {"messages": [{"role": "user", "content": "hi"}] * 1501}),
        "one long word": Strain("/tokenize", {"content": random.choice("A7 !") * 25_000}),
        "a large body, then a hang-up": Strain("/completion", {"prompt": "a b " * 250_000}, hangs_up=True),
        "too large a body": Strain("/completion", {"prompt": "z" * MAX_BODY_BYTES}, (413,)),
        "too large a header": Strain("/completion", endless, (400,), header_bytes=66_000),
        "a saved slot": Strain(f"{slot}save", {"filename": "soak"}),
        "a restored slot": Strain(f"{slot}restore", {"filename": "soak"}, (200, 400)),  # none may be saved yet
    }


def _words(random: Random, count: int) -> str:
    return " ".join("".join(random.choices(ascii_lowercase, k=random.randint(1, 4))) for _ in range(count))


def _route_and_body(number: int) -> tuple[str, dict[str, Any]]:
    random = Random(number)
    prompt = f"{_words(Random(random.randrange(SYSTEM_PROMPTS)), 40)} {_words(random, random.choice([1, 5, 20, 60]))}"
    tokens, stream, temperature = random.choice([1, 8, 30, 90]), random.random() < 0.7, random.choice([0, 0.9])
    usual = {"max_tokens": tokens, "stream": stream, "temperature": temperature, "seed": number}
    chat = {"messages": [{"role": "user", "content": prompt}]}
    tgi = {"max_new_tokens": tokens, "do_sample": temperature > 0, "seed": number}
    sglang = {"max_new_tokens": tokens, "temperature": 0}
    requests: list[tuple[str, dict[str, Any]]] = [
        ("/completion", {"prompt": prompt, "repeat_penalty": 1.1, **usual}),
        ("/completion", {"prompt": prompt, "grammar": 'root ::= [a-m ]* "."', **usual}),
        ("/completion", {"prompt": prompt, **LAZY_GRAMMAR, **usual}),
        ("/v1/completions", {"prompt": prompt, "stop": ["q"], **usual}),
        ("/v1/chat/completions", chat | usual),
        ("/v1/chat/completions", chat | usual | {"tools": [{"type": "function", "function": TOOL}]}),
        ("/v1/messages", chat | usual | {"temperature": 0}),
        ("/generate_stream" if stream else "/generate", {"inputs": prompt, "parameters": tgi}),
        ("/generate", {"text": prompt, "stream": stream, "sampling_params": sglang}),
    ]
    return random.choice(requests)


def good_request(endpoint: Endpoint, number: int) -> Exchange:
    return post(endpoint, *_route_and_body(number))


def bad_request(endpoint: Endpoint, number: int) -> Exchange:
    return Exchange(endpoint, endpoint.message("POST", _route_and_body(number)[0], Random(number).choice(BAD_BODIES)))


def answer_in(response: Response) -> str | None:
    """Returns all its text, whatever the dialect, or None if it did not end well."""
    events = [] if response.failure else [event for _, event in response.events()]
    return None if not events or any("error" in event for event in events) else "".join(_texts(events))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from [item] if name in TEXT_FIELDS and isinstance(item, str) else _texts(item)
