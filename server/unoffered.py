"""Refuses the fields of other servers that would change an answer, and that manyslot cannot obey."""

from collections.abc import Iterator
from typing import Any, Final

from manyslot.server.fields import Fields

_NAMES_BY_CURE: Final = {
    "This server takes and gives text only.": """audio modalities image_data audio_data video_data prompt_embeds
        input_embeds positional_embed_overrides""",
    "Start the server with --lora instead.": "lora lora_path adapter_id",
    "Start the server with --chat-template instead.": "chat_template",
    "Ask for several answers with 'n', and choose among them.": "use_beam_search beam_width",
    "Use 'logit_bias' or a grammar.": "allowed_token_ids logits_processors custom_logit_processor",
    "Use 'stop'.": "stop_regex",
    "Use a JSON Schema or a grammar.": "structural_tag guided_whitespace_pattern",
    "Use /v1/completions or /infill.": "suffix",
    "Use 'reasoning_budget_tokens' in a chat.": """max_thinking_tokens reasoning_budget_start_tag
        reasoning_budget_end_tag reasoning_budget_end_tags reasoning_budget_message""",
    "Send the whole conversation with each request.": "session_params thread.previous_message_id compaction",
    "Run the tools in the client, and list them in 'tools'.": "web_search_options mcp_servers container.skills",
    "/completion gives ids with 'return_tokens', and odds with 'n_probs'.": """return_token_ids
        return_tokens_as_token_ids return_logprob logprob_token_ids""",
    "Leave it out.": """prompt_logprobs decoder_input_details return_hidden_states watermark watermarking
        repetition_detection moderation""",
}
_CURES: Final = {name: cure for cure, names in _NAMES_BY_CURE.items() for name in names.split()}
_OFF: Final[tuple[Any, ...]] = (False, "", [], {})
_OWN_NEUTRALS: Final[dict[str, tuple[Any, ...]]] = {
    "modalities": (["text"], []),
    "beam_width": (0, 1),
    "web_search_options": (),
    "prompt_logprobs": (),
    "max_thinking_tokens": (),
}


def refuse_unoffered(body: Fields) -> None:
    """Clients send many of these with every request, switched off. Those pass."""
    for name, value in _given(body):
        is_off_for_each = isinstance(value, list) and all(item is None or item is False for item in value)
        if not is_off_for_each and value not in _OWN_NEUTRALS.get(name, _OFF):
            raise body.error(name, f"is not supported. {_CURES[name]}")


def _given(body: Fields) -> Iterator[tuple[str, Any]]:
    for name in _CURES:
        outer, _, inner = name.partition(".")
        value = body.raw(outer)
        if inner:
            value = value.get(inner) if isinstance(value, dict) else None
        if value is not None:
            yield name, value
