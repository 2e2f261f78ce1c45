"""Small random encoders and rerankers, and BERT's formula in plain float64 over a checkpoint's own tensors."""

import json
import math
import string

import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf import GGUFWriter, PoolingType
from safetensors.numpy import load_file, save_file

from manyslot.bench.random_model import add_vocabulary
from manyslot.native.convert.encoder_tokenizer import add_encoder_tokenizer
from manyslot.native.files.gguf_writer import PlannedTensor, write_gguf

MINILM, CROSS_ENCODER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
WIDTH, WIDE, HEADS, LAYERS, POSITIONS = 96, 160, 3, 2, 300
LETTERS = string.ascii_letters + string.digits + ".,?"
WORD_PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS, *(f"##{letter}" for letter in LETTERS)]
UNIGRAMS = ["<s>", "<pad>", "</s>", "<unk>", "▁", *LETTERS, *(f"▁{letter}" for letter in LETTERS)]
VOCABULARY = len(WORD_PIECES)
RERANK_TEMPLATE = "<|im_start|>user\nQuery: {query}\nDocument: {document}<|im_end|>\n<|im_start|>assistant\n"
# Most of these meet a place where llama.cpp's tokenisers and the makers' could part.
TEXTS = [
    "a",
    "  Blanks \n\n and\ttabs  ",
    "Café naïve ÅNGSTRÖM straße İstanbul Cafe\u0301",
    "北京是中国的首都。東京はとても大きいです。",
    "안녕하세요 세계, 한국어 문장입니다",
    "नमस्ते दुनिया, यह एक वाक्य है",
    "Привет! مرحبا สวัสดี Tiếng Việt",
    "😀 ™ ½ ﬁ — “quoted” … €5 zero\u200bwidth \ufeffmark",
    "def f(x): return x**2  # <b>a@b.org</b>",
    f"a digest of {'e3b0c44298fc1c14' * 8} is one word",
]


def random_tensors(shapes):
    """Norms are near 1, and no bias is zero. Queries and keys are large enough to pick a few positions."""
    random = np.random.default_rng(0)
    tensors = {}
    for name, shape in shapes.items():
        deviation = 0.2 if len(shape) == 1 else shape[-1] ** -0.5 * (2 if "query" in name or "attn_q" in name else 1)
        is_norm = "norm" in name.lower() and name.endswith("weight")
        tensors[name] = random.normal(is_norm, deviation, shape).astype(np.float32)
    return tensors


def write_bert_checkpoint(folder, model_type="bert", ranks=False, width=WIDTH, wide=WIDE, heads=HEADS):
    is_bert = model_type == "bert"
    config = {
        **{"model_type": model_type, "hidden_size": width, "intermediate_size": wide, "num_hidden_layers": LAYERS},
        **{"num_attention_heads": heads, "vocab_size": VOCABULARY, "layer_norm_eps": 1e-5, "hidden_act": "gelu"},
        **{"max_position_embeddings": POSITIONS + 2 * (not is_bert), "type_vocab_size": 1 + is_bert},
        "pad_token_id": int(not is_bert),
        "architectures": [("Bert" if is_bert else "XLMRoberta") + ("ForSequenceClassification" if ranks else "Model")],
        "id2label": {"0": "LABEL_0"},
    }
    biased = {"embeddings.LayerNorm": (width,), "pooler.dense": (width, width)}
    for layer in range(LAYERS):
        squares = ("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense")
        modules = dict.fromkeys(squares, (width, width))
        modules |= {"intermediate.dense": (wide, width), "output.dense": (width, wide)}
        modules |= dict.fromkeys(("attention.output.LayerNorm", "output.LayerNorm"), (width,))
        biased |= {f"encoder.layer.{layer}.{name}": shape for name, shape in modules.items()}
    tables = {"word": VOCABULARY, "position": config["max_position_embeddings"], "token_type": 1 + is_bert}
    prefix = ("bert." if is_bert else "roberta.") * ranks
    shapes = {f"{prefix}embeddings.{name}_embeddings.weight": (rows, width) for name, rows in tables.items()}
    biased = {prefix + name: shape for name, shape in biased.items()}
    if ranks and is_bert:
        biased["classifier"] = (1, width)
    elif ranks:
        biased |= {"classifier.dense": (width, width), "classifier.out_proj": (1, width)}
    for name, shape in biased.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(random_tensors(shapes), folder / "model.safetensors")
    if is_bert:
        (folder / "vocab.txt").write_text("\n".join(WORD_PIECES) + "\n")
    else:
        model = {"type": "Unigram", "unk_id": 3, "vocab": [[piece, -1.0] for piece in UNIGRAMS]}
        added = [{"id": index, "content": text, "special": True} for index, text in enumerate(UNIGRAMS[:4])]
        (folder / "tokenizer.json").write_text(json.dumps({"model": model, "normalizer": None, "added_tokens": added}))
    return folder


class FloatBert:
    """The formula of transformers' BertModel and XLMRobertaModel, and of their classifiers."""

    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        stored = load_file(folder / "model.safetensors").items()
        self.weights = {name.removeprefix("bert.").removeprefix("roberta."): values for name, values in stored}
        self.is_bert = self.config["model_type"] == "bert"

    def linear(self, x, name):
        return x @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def norm(self, x, name):
        normed = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + self.config["layer_norm_eps"])
        return normed * self.weights[f"{name}.LayerNorm.weight"] + self.weights[f"{name}.LayerNorm.bias"]

    def hidden(self, tokens, types=0):
        count, heads = len(tokens), self.config["num_attention_heads"]
        indices = {"word": tokens, "position": np.arange(count) + 2 * (not self.is_bert), "token_type": types}
        x = sum(self.weights[f"embeddings.{name}_embeddings.weight"][at] for name, at in indices.items())
        x = self.norm(x.astype(np.float64), "embeddings")
        for layer in (f"encoder.layer.{number}" for number in range(self.config["num_hidden_layers"])):
            q, k, v = (
                self.linear(x, f"{layer}.attention.self.{part}").reshape(count, heads, -1).swapaxes(0, 1)
                for part in ("query", "key", "value")
            )
            scores = np.exp(q @ k.swapaxes(1, 2) / math.sqrt(q.shape[-1]))
            mixed = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(count, -1)
            x = self.norm(x + self.linear(mixed, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
            wide = self.linear(x, f"{layer}.intermediate.dense")
            wide *= (1 + np.vectorize(math.erf)(wide / math.sqrt(2))) / 2
            x = self.norm(x + self.linear(wide, f"{layer}.output.dense"), f"{layer}.output")
        return x

    def score(self, tokens, types=0):
        dense, last = ("pooler.dense", "classifier") if self.is_bert else ("classifier.dense", "classifier.out_proj")
        return self.linear(np.tanh(self.linear(self.hidden(tokens, types)[0], dense)), last)[0]


def cosines(rows, others):
    rows, others = np.array(rows, np.float64), np.array(others, np.float64)
    return (rows * others).sum(-1) / np.linalg.norm(rows, axis=-1) / np.linalg.norm(others, axis=-1)


def write_retrieval_model(path, kind):
    """`kind` is nomic-bert, gemma-embedding, qwen3-embedding or qwen3-reranker, each as llama.cpp converts it."""
    header, tokens = GGUFWriter(None, "qwen3" if kind.startswith("qwen3") else kind), 400
    header.add_block_count(LAYERS)
    header.add_context_length(POSITIONS)
    header.add_embedding_length(WIDTH)
    header.add_feed_forward_length(WIDE)
    header.add_head_count(HEADS)
    header.add_rope_freq_base(1000.0)
    layer = {
        "attn_output": (WIDTH, WIDTH),
        "ffn_gate": (WIDE, WIDTH),
        "ffn_up": (WIDE, WIDTH),
        "ffn_down": (WIDTH, WIDE),
    }
    if kind == "nomic-bert":
        (path.parent / "vocab.txt").write_text("\n".join(WORD_PIECES))
        add_encoder_tokenizer(header, path.parent, tokens := VOCABULARY, lowers_case=False)
        header.add_layer_norm_eps(1e-12)
        header.add_token_type_count(2)
        header.add_causal_attention(False)
        layer |= {"attn_qkv": (3 * WIDTH, WIDTH), "attn_output_norm": (WIDTH,), "layer_output_norm": (WIDTH,)}
        others = {"token_types": (2, WIDTH), "token_embd_norm": (WIDTH,)}
    else:
        add_vocabulary(header, tokens, adds_bos=kind == "gemma-embedding")
        header.add_add_eos_token(kind != "qwen3-reranker")
        header.add_layer_norm_rms_eps(1e-6)
        layer |= dict.fromkeys(("attn_q", "attn_k", "attn_v"), (WIDTH, WIDTH))
        layer |= dict.fromkeys(("attn_norm", "ffn_norm"), (WIDTH,))
        layer |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (WIDTH // HEADS,))
        others = {"output_norm": (WIDTH,)}
    if kind == "gemma-embedding":
        header.add_sliding_window(16)
        header.add_sliding_window_pattern(2)
        for name, (rows, columns) in {"dense_2": (WIDE, WIDTH), "dense_3": (WIDTH, WIDE)}.items():
            header.add_dense_features_dims(name, columns, rows)
            others[name] = rows, columns
        layer |= dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (WIDTH,))
    if kind == "qwen3-reranker":
        header.add_classifier_output_labels(["yes", "no"])
        header.add_string("tokenizer.chat_template.rerank", RERANK_TEMPLATE)
        others["cls.output"] = 2, WIDTH
    poolings = {"qwen3-embedding": PoolingType.LAST, "qwen3-reranker": PoolingType.RANK}
    header.add_pooling_type(poolings.get(kind, PoolingType.MEAN))
    modules = {"token_embd": (tokens, WIDTH), **others}
    modules |= {f"blk.{number}.{name}": shape for number in range(LAYERS) for name, shape in layer.items()}
    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    shapes |= {f"{name}.bias": shape for name, shape in modules.items() if kind == "nomic-bert" and len(shape) == 1}
    tensors = [PlannedTensor(name, each.shape, Kind.F32, [each]) for name, each in random_tensors(shapes).items()]
    write_gguf(path, header, tensors)
    return path


def llama_cpp_embeddings(path, inputs):
    """Each input alone, through llama-cpp-python's own binding, pooled or ranked as the file says."""
    import llama_cpp

    model = llama_cpp.Llama(str(path), embedding=True, n_ctx=512, n_threads=1, n_threads_batch=1, verbose=False)
    rows = []
    for tokens in inputs:
        model.tokenize = lambda *_, tokens=tokens, **__: list(tokens)
        rows.append(model.embed("", normalize=False))
    model.close()
    return np.array(rows)
