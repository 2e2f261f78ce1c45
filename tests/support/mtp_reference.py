"""llama.cpp's logits for a draft from an MTP head, fed as its server feeds them."""

import ctypes
from contextlib import ExitStack

import llama_cpp as llama
import numpy as np

MTP_CONTEXT, DECODE = 1, 1


def llama_cpp_draft_logits(target_path, head_path, tokens, guesses):
    """Returns a row for the token after `tokens`, and one for the token after each of `guesses`."""
    with ExitStack() as stack:
        target = Context(stack, target_path)
        head, shares_kv = Context(stack, head_path, target), "assistant" in head_path.name
        last = len(tokens) - 1
        hidden = target.decode(tokens[:last], 0)[1]
        if not shares_kv:
            head.decode(tokens[:last], 0, np.vstack([np.zeros_like(hidden[:1]), hidden[:-1]]))
        rows = []
        for depth, token in enumerate([tokens[last], *guesses]):
            logits, hidden = head.decode([token], last if shares_kv else last + depth, hidden[-1:])
            rows.append(logits[0])
        return np.array(rows)


class Context:
    def __init__(self, stack, path, target=None):
        llama.llama_backend_init()
        loading, settings = llama.llama_model_default_params(), llama.llama_context_default_params()
        loading.load_mtp = target is not None
        model = llama.llama_model_load_from_file(bytes(path), loading)
        stack.callback(llama.llama_model_free, model)
        settings.n_ctx, settings.n_threads, settings.n_threads_batch = 512, 1, 1
        settings.type_k = settings.type_v = llama.GGML_TYPE_F32
        settings.flash_attn_type = 0  # it would round KV to f16
        if target:
            settings.ctx_type, settings.ctx_other = MTP_CONTEXT, target.address
        self.address = llama.llama_init_from_model(model, settings)
        stack.callback(llama.llama_free, self.address)
        llama.llama_set_embeddings_nextn(self.address, True, True)
        self.width = llama.llama_model_n_embd_out(model)
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def decode(self, tokens, first_position, hidden=None):
        batch = llama.llama_batch_ext_init(self.address)
        for row, token in enumerate(tokens):
            llama.llama_batch_ext_add_token(batch, 0, token)
            llama.llama_batch_ext_set_pos(batch, row, (ctypes.c_int32 * 4)(*[first_position + row] * 4))
            llama.llama_batch_ext_set_output_logits(batch, row, True)
            if hidden is not None:
                state = llama.llama_embd(np.ctypeslib.as_ctypes(hidden[row]), 1, self.width)
                assert llama.llama_batch_ext_set_embd_state(batch, row, state)
        assert llama.llama_process(self.address, DECODE, batch) == 0
        llama.llama_batch_ext_free(batch)
        readers = (llama.llama_get_logits_ith, self.vocabulary), (llama.llama_get_embeddings_nextn_ith, self.width)
        return [
            np.array([np.ctypeslib.as_array(read(self.address, row), (size,)) for row in range(len(tokens))])
            for read, size in readers
        ]
