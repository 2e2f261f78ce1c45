"""Hugging Face's Text Generation Inference."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace
from typing import Final

import orjson
from fastapi import APIRouter, Request, Response

from manyslot import __version__
from manyslot.server.api.options import neutral_options, read_cache_salt, read_precedence
from manyslot.server.api.service import Service, service_of
from manyslot.server.chat.grammar import schema_constraint
from manyslot.server.errors import ApiError
from manyslot.server.generation.choice import Generation
from manyslot.server.generation.options import Options, Prompt
from manyslot.server.generation.scores import PromptScores
from manyslot.server.generation.updates import NewText, Result, Stop
from manyslot.server.http.body import read_body
from manyslot.server.http.fields import FLOAT32_MAX, MAX_LISTED_STRINGS, Fields
from manyslot.server.http.responses import Json, json_list, json_reply, use_error_format
from manyslot.server.http.streams import event_stream, sse
from manyslot.slots.request import Constraint, GrammarKind, Scoring

DEFAULT_NEW_TOKENS: Final = 100
FINISH_REASONS: Final = {Stop.LIMIT: "length", Stop.TOKEN: "eos_token", Stop.STRING: "stop_sequence"}
_ASK_FOR_SAMPLING: Final = ("temperature", "top_k", "top_p", "typical_p")


router = APIRouter()


@router.get("/info")
async def info(http: Request) -> Response:
    service = service_of(http)
    return json_reply(
        {
            "model_id": service.model.name,
            "model_pipeline_tag": "text-generation",
            "max_concurrent_requests": service.config.slots,
            "max_best_of": 1,
            "max_stop_sequences": MAX_LISTED_STRINGS,
            "max_input_tokens": service.context_tokens - 1,
            "max_total_tokens": service.context_tokens,
            "max_client_batch_size": 1,
            "validation_workers": 2,
            "router": "manyslot",
            "version": __version__,
        }
    )


async def generate(http: Request, body: Fields) -> Response:
    use_error_format(http.scope, tgi_error)
    return json_reply(await (await _start(http, body, stream=False)).whole())


@router.post("/generate_stream")
async def generate_stream(http: Request) -> Response:
    use_error_format(http.scope, tgi_error)
    return await (await _start(http, await read_body(http), stream=True)).streamed()


@router.post("/")
async def generate_either(http: Request) -> Response:
    use_error_format(http.scope, tgi_error)
    body = await read_body(http)
    stream = body.boolean("stream", False)
    answer = await _start(http, body, stream=stream, full_text=True)
    return await answer.streamed() if stream else json_reply([await answer.whole()])


def tgi_error(error: ApiError) -> tuple[int, Json]:
    known = {400: (422, "validation"), 500: (424, "generation"), 503: (503, "overloaded")}
    status, kind = known.get(error.status, (error.status, "validation"))
    return status, {"error": error.message, "error_type": kind}


async def _start(http: Request, body: Fields, *, stream: bool, full_text: bool = False) -> "_Answer":
    service, inputs, parameters = service_of(http), body.required_string("inputs"), body.object("parameters")
    if not inputs:
        raise body.error("inputs", "must not be empty.")
    scores_prompt = not stream and parameters.boolean("decoder_input_details", False)
    details = parameters.boolean("details", False) or scores_prompt
    parameters = parameters.without("decoder_input_details") if scores_prompt else parameters
    echo = inputs if parameters.boolean("return_full_text", full_text) else ""
    options = await service.threads.run_if_long(
        body.size_bytes, lambda: _read_options(service, parameters, stream or details)
    )
    options = replace(options, cache_salt=read_cache_salt(body, parameters), precedence=read_precedence(body))
    options = replace(options, scoring=Scoring() if scores_prompt else None)
    kept_tokens = parameters.integer("truncate", 0, 1)
    tokens = await service.encode(inputs, add_special=True, parse_special=True)
    generation = await service.submit(http, [Prompt(tokens[-kept_tokens:], options)])
    return _Answer(service, generation, echo, details, sampled=options.sampling.temperature > 0)


def _read_options(service: Service, parameters: Fields, by_token: bool) -> Options:
    parameters.integer("max_new_tokens", None, 1)
    constraint = _constraint(parameters.object("grammar"))
    options = neutral_options(
        parameters.without("grammar"), service.defaults, service.vocabulary, constraint, DEFAULT_NEW_TOKENS
    )
    if options.completions != 1 or not options.max_new_tokens:
        raise ApiError(400, "This route gives one answer of at least one token. Use /v1/completions for others.")
    top_tokens = parameters.integer("top_n_tokens", 0, 0, service.vocabulary.size)
    sampling = replace(options.sampling, n_probs=top_tokens if by_token else None, post_sampling_probs=False)
    if not parameters.boolean("do_sample", False) and not any(name in parameters for name in _ASK_FOR_SAMPLING):
        sampling = replace(sampling, temperature=0.0)
    return replace(options, sampling=sampling, keep_stop_string=True, stream=by_token)


def _constraint(grammar: Fields) -> Constraint | None:
    if not grammar.values:
        return None
    kind, value = grammar.string("type", ""), grammar.required("value")
    if kind == "regex":
        return Constraint(GrammarKind.REGEX, grammar.string("value", ""))
    if kind not in ("json", "json_schema"):
        raise grammar.error("type", f"must be 'json' or 'regex', but is '{kind}'.")
    if isinstance(value, str):
        return Constraint(GrammarKind.JSON_SCHEMA, value)
    schema = grammar.object("value")
    return schema_constraint(
        (schema.object("schema") if kind == "json_schema" and "schema" in schema else schema).values
    )


@dataclass
class _Answer:
    service: Service
    generation: Generation
    echo: str
    details: bool
    sampled: bool

    async def whole(self) -> Json:
        tokens: list[Json] = []
        top_tokens: list[orjson.Fragment] = []
        if self.details:
            async for piece in self.generation:
                for entry in self._tokens(piece) if isinstance(piece, NewText) else ():
                    tokens.append(entry["token"])
                    top_tokens.append(json_list(entry.get("top_tokens", ())))
        (result,) = await self.generation.results()
        reply: Json = {"generated_text": self.echo + result.text}
        if self.details:
            scores = result.prompt_scores
            prefill = (
                await self.service.threads.run_if_long(scores.entries, lambda: self._prefill(scores)) if scores else []
            )
            reply["details"] = {**self._details(result), "prefill": prefill, "tokens": tokens}
            if result.options.sampling.n_probs:
                reply["details"]["top_tokens"] = top_tokens
        return reply

    async def streamed(self) -> Response:
        return await event_stream(self.generation, self._events())

    async def _events(self) -> AsyncIterator[bytes]:
        held: Json = {}  # the last token's event, which carries the whole text
        async for update in self.generation:
            if isinstance(update, NewText):
                for index, token in enumerate(self._tokens(update), update.predicted_tokens - len(update.tokens) + 1):
                    held = {"index": index, **token, "generated_text": None, "details": None}
                    if not update.last or index < update.predicted_tokens:
                        yield sse(held)
            elif isinstance(update, Result):
                details = {**self._details(update), "input_length": len(update.prompt)} if self.details else None
                yield sse(held | {"generated_text": self.echo + update.text, "details": details})

    def _details(self, result: Result) -> Json:
        seed = result.seed if self.sampled else None
        return {"finish_reason": FINISH_REASONS[result.stop], "generated_tokens": len(result.tokens), "seed": seed}

    def _prefill(self, scores: PromptScores) -> orjson.Fragment:
        text = self.service.spelled_out.whole_characters
        return json_list(
            {"id": token, "text": text(token), "logprob": probabilities and probabilities.drawn}
            for token, probabilities, _ in scores.tokens(0)
        )

    def _tokens(self, piece: NewText) -> Iterator[Json]:
        for event in piece.tokens:
            assert event.probabilities is not None
            drawn, top = event.probabilities
            entry: Json = {"token": self._token(event.token, drawn, piece.text if event is piece.tokens[-1] else "")}
            if top:
                shown = self.service.shown
                entry["top_tokens"] = [self._token(token, value, shown.whole_characters(token)) for token, value in top]
            yield entry

    def _token(self, token: int, logprob: float, text: str) -> Json:
        special = self.service.vocabulary.is_control(token)
        if special and not text:
            text = self.service.spelled_out.whole_characters(token)
        return {"id": token, "text": text, "logprob": max(float(logprob), -FLOAT32_MAX), "special": special}
