"""Loads the HTTP side's part of the model: its facts, vocabulary and chat template."""

import logging
from typing import NamedTuple

from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.tokeniser.vocabulary import Vocabulary
from manyslot.server.chat.prompt import Chat
from manyslot.server.flags.config import Config
from manyslot.server.model.facts import ModelFacts, apply_overrides, read_facts

log = logging.getLogger(__name__)


class LoadedModel(NamedTuple):
    facts: ModelFacts
    vocabulary: Vocabulary
    chat: Chat


def load_model(file: GgufFile, config: Config) -> LoadedModel:
    apply_overrides(file, config.overrides)
    facts = read_facts(file, config)
    vocabulary = Vocabulary(file.path, config.overrides)
    if vocabulary.lacks_pre_tokenizer:
        log.warning(
            "%s names no pre-tokenizer, so the default one is used and ANSWERS MAY BE WORSE. Convert the model again.",
            file.path,
        )
    _ = vocabulary.message_ends  # a pass over the vocabulary, which the first request should not pay for
    chat = Chat(vocabulary, file.metadata, config)
    if facts.is_encoder:
        chat.guesses.clear()  # it never chats
    for guess in chat.guesses:
        log.warning("%s", guess)
    return LoadedModel(facts, vocabulary, chat)
