"""Greedy answers from a real server, with their probabilities, so that two can be compared bit for bit."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from random import Random
from threading import Barrier

from tests.server.talk import ROOT, complete, speaking_to
from tests.support.server import running_server

GREEDY = {"temperature": 0, "ignore_eos": True, "n_probs": 3}


@contextmanager
def native_server(model, *flags, **options):
    with running_server("-m", model, *flags, cwd=ROOT, **options) as server, speaking_to(server):
        yield server


def words(seed, count):
    return Random(seed).choices(range(300, 1000), k=count)


def answer(server, prompt, new_tokens, **fields):
    return complete(server, prompt, n_predict=new_tokens, **GREEDY | fields)["completion_probabilities"]


def cold_answer(server, prompt, new_tokens, **fields):
    return answer(server, prompt, new_tokens, cache_prompt=False, **fields)


def at_once(act, arguments):
    together = Barrier(len(arguments))

    def act_with_the_others(argument):
        together.wait()
        return act(argument)

    with ThreadPoolExecutor(len(arguments)) as clients:
        return list(clients.map(act_with_the_others, arguments))


def post(server, path, **body):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()
