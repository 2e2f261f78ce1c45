"""Runs small work right after the last of the tiles that it needs, so that no worker waits for a phase of its own."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import Value

T = TypeVar("T")


class FollowedArguments(NamedTuple, Generic[T]):
    kernel: T
    arguments: T
    token_count_at: T
    most_tokens: T  # with more, nothing follows
    followers: T  # lists the address of a `Follower` for each tile


class Follower(NamedTuple, Generic[T]):
    """Whoever finishes the last of the tiles that it awaits runs one tile of its kernel for each token."""

    arrived: T
    awaited: T
    kernel: T
    arguments: T
    place: T  # so many tiles for each token come before its own


@dataclass(frozen=True)
class Followed:
    """A tile is one of another kernel."""

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: FollowedArguments[Value] = e.fields(arguments, FollowedArguments)
        tokens, worker, follower_at = e.load(a.token_count_at), e.parameters[2], e.variable(0)
        with e.when(a.most_tokens >= tokens):
            follower_at.set(e.load(a.followers + tile * 8))
            e.prefetch(follower_at.get())
        e.call_address(a.kernel, a.arguments, tile, worker)
        with e.when(follower_at.get() > 0):
            follower: Follower[Value] = e.fields(follower_at.get(), Follower)
            with e.when_last(follower_at.get(), 1, follower.awaited), e.loop(0, tokens) as token:
                e.call_address(follower.kernel, follower.arguments, follower.place * tokens + token, worker)
