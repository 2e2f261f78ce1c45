"""SGLang's native generation."""

import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Any, Final

from fastapi import Request, Response

from manyslot.server.api.options import neutral_options, read_cache_salt, read_precedence, refuse_unoffered
from manyslot.server.api.prompts import read_prompts
from manyslot.server.api.service import Service, service_of
from manyslot.server.generation.choice import Generation
from manyslot.server.generation.detokeniser import Pieces
from manyslot.server.generation.options import Options, Prompt
from manyslot.server.generation.scores import ScoredToken
from manyslot.server.generation.updates import NewText, Result, Stop
from manyslot.server.http.fields import FLOAT32_MAX, Fields
from manyslot.server.http.responses import Json, json_list
from manyslot.server.http.streams import DONE, event_stream, sse
from manyslot.slots.events import Token
from manyslot.slots.request import Constraint, GrammarKind, Scoring

DEFAULT_NEW_TOKENS: Final = 128
MAX_ID_CHARACTERS: Final = 4096  # every event repeats it
_GRAMMARS: Final = {"json_schema": GrammarKind.JSON_SCHEMA, "regex": GrammarKind.REGEX, "ebnf": GrammarKind.GBNF}
_LOGPROB_FIELDS: Final = ("return_logprob", "top_logprobs_num", "logprob_start_len")


async def generate(http: Request, body: Fields) -> Response:
    service, name = service_of(http), body.first("text", "input_ids")
    refuse_unoffered(body.without("return_logprob"))
    if "text" in body and "input_ids" in body:
        raise body.error("input_ids", "cannot be sent together with 'text'. Send one of them.")
    stream, shows_text = body.boolean("stream", False), body.boolean("return_text_in_logprobs", False)
    is_batch = isinstance(body.raw(name), list) and int not in map(type, body.raw(name)[:1])
    prompts = await read_prompts(body, name, service)
    options = await service.threads.run_if_long(body.size_bytes, lambda: _options_for_each(service, body, len(prompts)))
    ids = body.strings("rid", None) or [uuid.uuid4().hex for _ in prompts]
    if max(map(len, ids)) > MAX_ID_CHARACTERS:
        raise body.error("rid", f"an id may have at most {MAX_ID_CHARACTERS:,} characters.")
    if len(ids) not in (1, len(prompts)):
        raise body.error("rid", f"has {len(ids)} entries for {len(prompts)} prompts.")
    pairs = zip(prompts, _with_logprobs(body, options, prompts, service.vocabulary.size), strict=True)
    common = partial(replace, stream=stream, precedence=read_precedence(body))
    generation = await service.submit(http, [Prompt(tokens, common(own)) for tokens, own in pairs])
    names = [ids[index % len(ids)] for index, own in enumerate(options) for _ in range(own.completions)]
    several = is_batch or len(names) > 1
    final = partial(_final, generation, names, service.spelled_out if shows_text else None)
    if stream:
        return await event_stream(generation, _events(service, generation, names, several, final))
    results = await generation.results()
    size = sum(result.token_entries for result in results)
    return await service.reply(size, lambda: list(map(final, results)) if several else final(results[0]))


def _options_for_each(service: Service, body: Fields, prompts: int) -> list[Options]:
    if isinstance(body.raw("sampling_params"), list):
        each = list(body.objects("sampling_params", _for_each(body, "sampling_params", prompts)))
        options = [_read_options(service, parameters) for parameters in each]
    else:
        each = [body.object("sampling_params")] * prompts
        options = [_read_options(service, each[0])] * prompts
    salts, keys = _for_each(body, "cache_salt", prompts), _for_each(body, "extra_key", prompts)
    return [
        replace(own, cache_salt=read_cache_salt(Fields({"cache_salt": salt, "extra_key": key}), parameters))
        for own, parameters, salt, key in zip(options, each, salts, keys, strict=True)
    ]


def _with_logprobs(
    body: Fields, options: list[Options], prompts: Sequence[Sequence[int]], vocabulary_size: int
) -> Iterator[Options]:
    columns = [_for_each(body, name, len(prompts)) for name in _LOGPROB_FIELDS]
    for own, tokens, *values in zip(options, prompts, *columns, strict=True):
        fields = Fields(dict(zip(_LOGPROB_FIELDS, values, strict=True)))
        if not fields.boolean("return_logprob", False):
            yield own
            continue
        alternatives = min(fields.integer("top_logprobs_num", 0, 0), vocabulary_size)
        start = fields.integer("logprob_start_len", -1, -1)
        scoring = Scoring(alternatives, first_position=start + 1 if start >= 0 else len(tokens))
        yield replace(
            own, sampling=replace(own.sampling, n_probs=alternatives, post_sampling_probs=False), scoring=scoring
        )


def _for_each(body: Fields, name: str, prompts: int) -> list[Any]:
    """A field holds one value for all prompts, or a list with one for each."""
    if not isinstance(given := body.raw(name), list):
        return [given] * prompts
    if len(given) != prompts:
        raise body.error(name, f"has {len(given)} entries for {prompts} prompts.")
    return given


def _read_options(service: Service, parameters: Fields) -> Options:
    constraints = [Constraint(kind, text) for name, kind in _GRAMMARS.items() if (text := parameters.string(name, ""))]
    if len(constraints) > 1:
        raise parameters.error("json_schema", "only one of json_schema, regex and ebnf may be set.")
    constraint = constraints[0] if constraints else None
    fields = parameters.without(*_GRAMMARS)
    return neutral_options(fields, service.defaults, service.vocabulary, constraint, DEFAULT_NEW_TOKENS)


def _reply(generation: Generation, names: list[str], index: int, text: str, tokens: list[int]) -> Json:
    choice = generation.choices[index]
    facts = {
        "id": names[index],
        "prompt_tokens": choice.prompt_tokens,
        "completion_tokens": len(tokens),
        "cached_tokens": choice.cached_tokens,
        "e2e_latency": time.monotonic() - choice.arrived_at,
        "finish_reason": None,
    }
    return {"text": text, "output_ids": tokens, "meta_info": facts}


def _final(generation: Generation, names: list[str], pieces: Pieces | None, result: Result) -> Json:
    tokens = [event.token for event in result.tokens]
    reply = _reply(generation, names, result.index, result.text, tokens)
    if result.stop is Stop.LIMIT:
        reason: Json = {"type": "length", "length": len(tokens)}
    else:
        reason = {"type": "stop", "matched": result.stop_string or tokens[-1]}
    reply["meta_info"] |= {"e2e_latency": result.elapsed_s, "finish_reason": reason}
    if scores := result.prompt_scores:
        alternatives = result.options.sampling.n_probs or 0
        reply["meta_info"] |= _logprobs("input", lambda: scores.tokens(alternatives), alternatives, pieces)
        reply["meta_info"] |= _logprobs("output", lambda: result.tokens, alternatives, pieces)
    return reply


def _logprobs(
    side: str, tokens: Callable[[], Iterable[Token | ScoredToken]], alternatives: int, pieces: Pieces | None
) -> Json:
    def entry(token: int, logprob: float | None) -> tuple[float | None, int, str | None]:
        return logprob and max(logprob, -FLOAT32_MAX), token, None if pieces is None else pieces.whole_characters(token)

    own = (entry(each.token, each.probabilities and each.probabilities.drawn) for each in tokens())
    top = (each.probabilities and list(starmap(entry, each.probabilities.top)) for each in tokens())
    listed = {f"{side}_top_logprobs": json_list(top, at_a_time=16)} if alternatives else {}
    return {f"{side}_token_logprobs": json_list(own), **listed}


async def _events(
    service: Service, generation: Generation, names: list[str], several: bool, final: Callable[[Result], Json]
) -> AsyncIterator[bytes]:
    texts = [""] * len(names)
    tokens: list[list[int]] = [[] for _ in names]
    async for update in generation.after_scores():
        index = update.index
        if isinstance(update, Result):
            reply = await service.threads.run_if_long(update.token_entries, partial(final, update))
        elif isinstance(update, NewText) and not update.last:
            texts[index] += update.text
            tokens[index] += [event.token for event in update.tokens]
            reply = _reply(generation, names, index, texts[index], tokens[index])
        else:
            continue
        yield sse(reply | {"index": index} if several else reply)
    yield DONE
