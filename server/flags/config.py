"""Every flag that the server obeys. Each class is one section of `--help` and of docs/flags.md."""

from dataclasses import dataclass
from typing import Any

from manyslot.gpu_offload.settings import (
    ALL_LAYERS,
    DEFAULT_MARGIN_MIB,
    DENSE_FEED_FORWARD,
    EXPERTS,
    LOAD_MODES,
    MOST_LAYERS,
    ROPE_SCALINGS,
    SPLIT_MODES,
    kept_on_cpu,
)
from manyslot.native.settings import ISA_NAMES
from manyslot.native.tokeniser.llama_library import Override
from manyslot.server.flags.flag import (
    CPU_MASK,
    CPU_RANGE,
    DRAFT_TYPES,
    FILE_TEXT,
    HUB_TOKEN,
    HUB_URL,
    JSON_FILE,
    JSON_OBJECT,
    KEYS,
    LAYERS,
    MARGINS,
    ON_OFF,
    ON_OFF_AUTO,
    ONE_TEXT,
    OVERRIDES,
    PROPORTIONS,
    SCALED_FILES,
    SWITCH,
    TENSOR_PLACES,
    TOKEN_BIAS,
    TOKEN_LIMIT,
    csv_row,
    flag,
    integer,
    number,
    one_of,
    path,
    separated,
    text,
)
from manyslot.server.flags.key_file import KEY_FILE, KeyFile
from manyslot.slots.drafts import MOST_DRAFT_TOKENS

DEFAULT_SLOTS = 128
REASONING_FORMATS = ("auto", "none", "deepseek", "deepseek-legacy")
NGRAM_DRAFTS, MODEL_DRAFTS, MTP_DRAFTS = "ngram-simple", "draft-simple", "draft-mtp"
_CACHE_TYPES = one_of(
    "f32", "f16", "bf16", "f8_e4m3", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl", "auto", shown="TYPE"
)
_MOST = 2**31 - 1

# ruff: noqa: RUF009 (`flag` returns a dataclass field)
# fmt: off


@dataclass(frozen=True)
class ModelFlags:
    """Model"""

    model: str | None = flag("-m --model", path("PATH"), None,
        "A GGUF file, the first of its shards, or a checkpoint folder.", env="MODEL")
    hf_repo: str | None = flag("-hf -hfr --hf-repo", text("USER/MODEL[:QUANT]"), None,
        "Fetch the model from Hugging Face. With no quant named, Q4_K_M.", env="HF_REPO")
    hf_file: str | None = flag("-hff --hf-file", text("NAME"), None, "The file to fetch from -hf.", env="HF_FILE")
    hf_url: tuple[str, str] | None = flag("-mu --model-url", HUB_URL, None,
        "The address of a file on Hugging Face: the same as -hf with -hff.", env="MODEL_URL")
    hf_token: str | None = flag("-hft --hf-token", HUB_TOKEN, None, "Hugging Face access token.", env="$HF_TOKEN")
    offline: bool = flag("--offline", SWITCH, False, "Use only models that are already cached.",
        env="OFFLINE $LLAMA_OFFLINE")
    aliases: tuple[str, ...] = flag("-a --alias", separated("NAME,..."), (),
        "The model's name in replies: the first in sorted order. Without it, the -hf or -m value.", env="ALIAS")
    tags: tuple[str, ...] = flag("--tags", separated("TAG,..."), (), "Labels listed by /v1/models.", env="TAGS")
    rope_base: float = flag("--rope-freq-base", number(0), 0.0,
        "RoPE base frequency; 0 is the model's.", env="ROPE_FREQ_BASE")
    rope_frequency_scale: float = flag("--rope-freq-scale", number(0), 0.0,
        "Multiplies RoPE's frequencies; 0 is the model's.", env="ROPE_FREQ_SCALE")
    rope_context_scale: float = flag("--rope-scale", number(0), 0.0,
        "Stretches positions by X: the same as --rope-freq-scale 1/X.", env="ROPE_SCALE")
    rope_scaling: str | None = flag("--rope-scaling", one_of(*ROPE_SCALINGS), None,
        "How --rope-scale applies. Without it, the model's way.", env="ROPE_SCALING_TYPE")
    yarn_original_tokens: int | None = flag("--yarn-orig-ctx", integer(0, _MOST), None,
        "The context that YaRN stretches.", env="YARN_ORIG_CTX")
    yarn_extrapolation: float | None = flag("--yarn-ext-factor", number(), None,
        "YaRN's share of extrapolation.", env="YARN_EXT_FACTOR")
    yarn_attention: float | None = flag("--yarn-attn-factor", number(), None,
        "YaRN's scale of attention.", env="YARN_ATTN_FACTOR")
    yarn_beta_slow: float | None = flag("--yarn-beta-slow", number(), None,
        "Turns below which YaRN only interpolates.", env="YARN_BETA_SLOW")
    yarn_beta_fast: float | None = flag("--yarn-beta-fast", number(), None,
        "Turns above which it only extrapolates.", env="YARN_BETA_FAST")
    overrides: tuple[Override, ...] = flag("--override-kv", OVERRIDES, (),
        "Replaces a value in the file's metadata. TYPE is int, float, bool or str.", repeats=True)
    warmup: bool = flag("--warmup", SWITCH, True, "Run one pass before reporting healthy.", off="--no-warmup")


@dataclass(frozen=True)
class CapacityFlags:
    """Slots, batches and memory"""

    pool_tokens: int = flag("-c --ctx-size", integer(0, _MOST), 0,
        "Tokens in the one KV pool that all slots share; 0 is what fits in half the free memory.", env="CTX_SIZE")
    parallel: int = flag("-np --parallel", integer(-1, 65536), -1,
        f"Slots, that is, requests running at once; -1 is {DEFAULT_SLOTS}. Further requests wait.", env="N_PARALLEL")
    max_queue: int = flag("--max-queue", integer(0), 1024,
        "Requests held beyond -np. One more gets a 503 with Retry-After.", env="$MANYSLOT_MAX_QUEUE")
    min_tokens_per_second: float = flag("--min-tokens-per-second", number(0), 0,
        "The slowest acceptable stream. New requests wait rather than slow the others below it; 0 is off.",
        env="$MANYSLOT_MIN_TOKENS_PER_SECOND")
    kv_unified: bool = flag("-kvu --kv-unified", SWITCH, True,
        "One request may use the whole pool. Off limits each to -c / -np.",
        env="KV_UNIFIED", off="-no-kvu --no-kv-unified")
    slot_tokens: int | None = flag("--kv-unified-per-slot", integer(2, _MOST), None,
        "Most tokens of one request. Without -c, the pool is -np times this.", env="KV_UNIFIED_PER_SLOT")
    cache_mib: int = flag("-cram --cache-ram", integer(-1, _MOST), 8192,
        "Most MiB of snapshots, from which a model with windows or recurrent layers reuses a prefix. Lowered to what "
        "fits; -1 is all that fits.", env="CACHE_RAM")
    checkpoints: int = flag("-ctxcp --ctx-checkpoints --swa-checkpoints", integer(0, _MOST), 32,
        "Most snapshots that one request leaves.", env="CTX_CHECKPOINTS SWA_CHECKPOINTS")
    full_windows: bool = flag("--swa-full", SWITCH, False,
        "Window layers keep all their KV, so any cached prefix can be reused. On llama.cpp's engine they always do.",
        env="SWA_FULL")
    batch_tokens: int = flag("-b --batch-size", integer(1, _MOST), 2048,
        "Most tokens in one step, over all requests.", env="BATCH")
    pass_tokens: int = flag("-ub --ubatch-size", integer(1, _MOST), 512,
        "Most tokens in one pass over the weights; lowered to -b, and natively to 256.", env="UBATCH")
    step_budget_ms: float | None = flag("--step-budget-ms", number(0.001), None,
        "Milliseconds that prompts may add to a step while others generate (see scheduling.md).",
        env="$MANYSLOT_STEP_BUDGET_MS")
    key_type: str = flag("-ctk --cache-type-k", _CACHE_TYPES, "auto",
        "How keys are stored: any of llama-server's types, or auto, which is 16-bit integers on the native engine and "
        "f16 on llama.cpp's. The native engine also has f16 and q8_0, and takes the nearer one with a warning.",
        env="CACHE_TYPE_K")
    value_type: str = flag("-ctv --cache-type-v", _CACHE_TYPES, "auto", "The same for values.", env="CACHE_TYPE_V")
    load_mode: str = flag("-lm --load-mode", one_of("auto", *LOAD_MODES), "auto",
        "How llama.cpp's engine reads the file. The mlock modes lock the weights on both engines.", env="LOAD_MODE")
    repack: bool = flag("--repack", SWITCH, True,
        "Copy weights into the layout that is fastest. Off serves them from the mapped file, on llama.cpp's engine.",
        env="REPACK", off="-nr --no-repack")
    mmap: bool = flag("--mmap", SWITCH, True, "Off is --load-mode none.", env="MMAP", off="--no-mmap")
    mlock: bool = flag("--mlock", SWITCH, False, "The same as --load-mode mlock.", env="MLOCK")
    direct_io: bool = flag("-dio --direct-io", SWITCH, False,
        "The same as --load-mode dio.", env="DIO", off="-ndio --no-direct-io")

    @property
    def slots(self) -> int:
        return self.parallel if self.parallel > 0 else DEFAULT_SLOTS

    @property
    def snapshot_bytes(self) -> int:
        return (_MOST if self.cache_mib < 0 else self.cache_mib) << 20 if self.checkpoints else 0

    def request_limits(self, pool_tokens: int) -> list[int]:
        """Lists the limits that the flags put on one request's tokens, in a pool of this size."""
        limits = [self.slot_tokens] if self.slot_tokens else []
        return limits if self.kv_unified else [*limits, pool_tokens // self.slots]


@dataclass(frozen=True)
class DraftFlags:
    """Drafts, which change no answer (see speculation.md)"""

    spec_types: tuple[str, ...] = flag("--spec-type", DRAFT_TYPES, (),
        "Without it, drafts come from n-gram lookup, and from -md or else the model's own MTP head. none turns all "
        "off. ngram-* leaves that head unloaded. draft-mtp also fetches the mtp- file of -hf. draft-simple takes -md "
        "as a whole model, even if it has a head.", env="SPEC_TYPE", repeats=True)
    draft_model: str | None = flag("-md --model-draft --spec-draft-model", path("PATH"), None,
        "A smaller model with the same vocabulary, or an MTP head's file. With -hfd, the file to fetch.",
        env="SPEC_DRAFT_MODEL MODEL_DRAFT")
    draft_repo: str | None = flag("-hfd -hfrd --hf-repo-draft --spec-draft-hf", text("USER/MODEL[:QUANT]"), None,
        "Fetch it from Hugging Face: the repository's mtp- file if it has one, else its model.",
        env="SPEC_DRAFT_HF_REPO HFD_REPO")
    most_draft_tokens: int = flag("--draft --draft-n --draft-max --spec-draft-n-max", integer(0), MOST_DRAFT_TOKENS,
        f"Most tokens in a draft from a model, up to {MOST_DRAFT_TOKENS}. Within that, measured costs decide.",
        env="SPEC_DRAFT_N_MAX DRAFT_MAX")
    least_draft_confidence: float = flag("--draft-p-min --spec-draft-p-min", number(0), 0.0,
        "Such a draft ends before a token to which its model gives less probability.",
        env="SPEC_DRAFT_P_MIN DRAFT_P_MIN")
    draft_key_type: str = flag("-ctkd --cache-type-k-draft --spec-draft-type-k", _CACHE_TYPES, "auto",
        "The same as -ctk, for that model's own KV.", env="SPEC_DRAFT_CACHE_TYPE_K CACHE_TYPE_K_DRAFT")
    draft_value_type: str = flag("-ctvd --cache-type-v-draft --spec-draft-type-v", _CACHE_TYPES, "auto",
        "The same for its values.", env="SPEC_DRAFT_CACHE_TYPE_V CACHE_TYPE_V_DRAFT")

    @property
    def drafts(self) -> bool:
        return self.spec_types[-1:] != ("none",)


@dataclass(frozen=True)
class ProcessorFlags:
    """Processors"""

    threads: int = flag("-t --threads", integer(-1, _MOST), -1,
        "Workers; -1 is the usable physical cores.", env="THREADS")
    cpu_mask: frozenset[int] | None = flag("-C --cpu-mask", CPU_MASK, None, "The CPUs that workers may use.")
    cpu_range: frozenset[int] | None = flag("-Cr --cpu-range", CPU_RANGE, None, "The same as a range; adds to -C.")
    numa: str | None = flag("--numa", one_of("distribute", "isolate", "numactl"), None,
        "Use every node, one node, or the inherited CPU mask.", env="NUMA")
    isa: str = flag("--isa", one_of(*dict.fromkeys(("auto", *ISA_NAMES))), "auto",
        "The instruction set that kernels are generated for.", env="$MANYSLOT_ISA")


@dataclass(frozen=True)
class GpuFlags:
    """Engines and GPUs"""

    backend: str = flag("--engine", one_of("auto", "native", "llama.cpp"), "auto",
        "auto is the native engine, unless a GPU, the model or a flag needs llama.cpp.", env="$MANYSLOT_ENGINE")
    gpu_layers: str = flag("-ngl --gpu-layers --n-gpu-layers", LAYERS, "auto",
        "Layers on the GPUs, with their KV; the output head is the first. auto is as many as fit.", env="N_GPU_LAYERS")
    list_devices: bool = flag("--list-devices", SWITCH, False, "Print the GPUs that can be used, and exit.")
    devices: tuple[str, ...] = flag("-dev --device", separated("NAME,..."), (),
        "The GPUs to use, or none. Without it, all.", env="DEVICE")
    rpc_servers: tuple[str, ...] = flag("--rpc", separated("HOST:PORT,..."), (),
        "Also use the devices of these ggml RPC servers.", env="RPC")
    split_mode: str = flag("-sm --split-mode", one_of(*SPLIT_MODES), "layer",
        "How GPUs share the model: by layer, by tensor, or none for --main-gpu alone.", env="SPLIT_MODE")
    tensor_split: tuple[float, ...] = flag("-ts --tensor-split", PROPORTIONS, (),
        "Each GPU's share. Without it, by free memory.", env="TENSOR_SPLIT")
    main_gpu: int = flag("-mg --main-gpu", integer(-1), 0,
        "The GPU of --split-mode none; -1 is the CPU.", env="MAIN_GPU")
    fit: bool = flag("-fit --fit", ON_OFF, True, "Whether -ngl auto fits the layers to the GPUs' memory.", env="FIT")
    fit_target_mib: tuple[int, ...] = flag("-fitt --fit-target", MARGINS, (DEFAULT_MARGIN_MIB,),
        "MiB that fitting leaves free on each GPU. One value applies to all.", env="FIT_TARGET")
    tensor_places: tuple[tuple[str, str], ...] = flag("-ot --override-tensor", TENSOR_PLACES, (),
        "Puts the weights whose names match on the CPU or on a GPU. The first match wins, -cmoe's included.",
        env="OVERRIDE_TENSOR", repeats=True)
    cpu_experts: bool = flag("-cmoe --cpu-moe", SWITCH, False, "Keep all experts' weights on the CPU.", env="CPU_MOE")
    cpu_expert_layers: int = flag("-ncmoe --n-cpu-moe", integer(0), 0,
        "The same for the first N layers.", env="N_CPU_MOE")
    cpu_dense_layers: int = flag("-ncffn --n-cpu-ffn", integer(0), 0,
        "Keep the dense feed-forward weights of the first N layers on the CPU.", env="N_CPU_FFN")
    streams_weights: bool = flag("--op-offload", SWITCH, True,
        "Whether long prompts may stream the CPU's weights to a GPU, where that is faster.", off="--no-op-offload")
    flash_attention: str = flag("-fa --flash-attn", ON_OFF_AUTO, "auto",
        "llama.cpp's flash attention. Alone, -fa is on. No effect on the native engine.", env="FLASH_ATTN")
    kv_offload: bool = flag("-kvo --kv-offload", SWITCH, True,
        "Whether a GPU holds its layers' KV.", env="KV_OFFLOAD", off="-nkvo --no-kv-offload")

    @property
    def places_of_shorthands(self) -> tuple[tuple[str, str], ...]:
        """Spells -cmoe, -ncmoe and -ncffn as -ot would."""
        experts = range(MOST_LAYERS if self.cpu_experts else min(self.cpu_expert_layers, MOST_LAYERS))
        dense = range(min(self.cpu_dense_layers, MOST_LAYERS))
        return (*kept_on_cpu(EXPERTS, experts), *kept_on_cpu(DENSE_FEED_FORWARD, dense))

    @property
    def offloaded_layers(self) -> int | None:
        """None is as many as fit. As in llama-server, -1 is auto and any lower count is all."""
        if self.gpu_layers in ("auto", "-1"):
            return None
        return ALL_LAYERS if self.gpu_layers == "all" else max(ALL_LAYERS, min(int(self.gpu_layers), 1 << 20))


@dataclass(frozen=True)
class LlamaCppFlags:
    """Changes to the model, which the llama.cpp engine serves"""

    whole_adapters: tuple[str, ...] = flag("--lora", csv_row("FILE,..."), (),
        "LoRA adapters, for every request.", repeats=True)
    scaled_adapters: tuple[tuple[str, float], ...] = flag("--lora-scaled", SCALED_FILES, (),
        "The same, each with a scale.", repeats=True)

    @property
    def adapters(self) -> tuple[tuple[str, float], ...]:
        return (*((path, 1.0) for path in self.whole_adapters), *self.scaled_adapters)


def _default(names: str, kind: Any, field: str, **options: Any) -> Any:
    return flag(names, kind, None, f"The default for `{field}`.", field=field, **options)


@dataclass(frozen=True)
class RequestFlags:
    """Defaults for requests"""

    n_predict: int | None = _default("-n --predict --n-predict", TOKEN_LIMIT, "n_predict", env="N_PREDICT")
    seed: int | None = _default("-s --seed", integer(), "seed")
    temperature: float | None = _default("--temp --temperature", number(), "temperature", env="TEMPERATURE")
    top_k: int | None = _default("--top-k", integer(), "top_k", env="TOP_K")
    top_p: float | None = _default("--top-p", number(), "top_p", env="TOP_P")
    min_p: float | None = _default("--min-p", number(), "min_p", env="MIN_P")
    typical_p: float | None = _default("--typical --typical-p", number(), "typical_p")
    top_n_sigma: float | None = _default("--top-n-sigma --top-nsigma", number(), "top_n_sigma")
    repeat_last_n: int | None = _default("--repeat-last-n", integer(-1), "repeat_last_n")
    repeat_penalty: float | None = _default("--repeat-penalty", number(), "repeat_penalty", env="REPEAT_PENALTY")
    presence_penalty: float | None = _default("--presence-penalty", number(), "presence_penalty",
        env="PRESENCE_PENALTY")
    frequency_penalty: float | None = _default("--frequency-penalty", number(), "frequency_penalty",
        env="FREQUENCY_PENALTY")
    xtc_probability: float | None = _default("--xtc-probability", number(), "xtc_probability")
    xtc_threshold: float | None = _default("--xtc-threshold", number(), "xtc_threshold")
    dry_multiplier: float | None = _default("--dry-multiplier", number(), "dry_multiplier")
    dry_base: float | None = _default("--dry-base", number(), "dry_base")
    dry_allowed_length: int | None = _default("--dry-allowed-length", integer(0), "dry_allowed_length")
    dry_penalty_last_n: int | None = _default("--dry-penalty-last-n", integer(-1), "dry_penalty_last_n")
    dry_sequence_breakers: tuple[str, ...] | None = flag("--dry-sequence-breaker", ONE_TEXT, None,
        "A default for `dry_sequence_breakers`; repeat it for more. `none` leaves no breaker.", repeats=True)
    dynatemp_range: float | None = _default("--dynatemp-range", number(), "dynatemp_range")
    dynatemp_exponent: float | None = _default("--dynatemp-exp", number(), "dynatemp_exponent")
    adaptive_target: float | None = _default("--adaptive-target", number(), "adaptive_target")
    adaptive_decay: float | None = _default("--adaptive-decay", number(), "adaptive_decay")
    mirostat: int | None = _default("--mirostat", integer(0, 2), "mirostat")
    mirostat_eta: float | None = _default("--mirostat-lr", number(), "mirostat_eta")
    mirostat_tau: float | None = _default("--mirostat-ent", number(), "mirostat_tau")
    sampler_names: tuple[str, ...] | None = _default("--samplers", separated("NAME;...", ";"), "samplers")
    sampler_letters: str | None = _default("--sampling-seq --sampler-seq", text("LETTERS"), "samplers")
    ignore_eos: bool | None = _default("--ignore-eos", SWITCH, "ignore_eos")
    logit_bias: tuple[Any, ...] | None = _default("-l --logit-bias", TOKEN_BIAS, "logit_bias", repeats=True)
    stop: tuple[str, ...] | None = _default("-r --reverse-prompt", ONE_TEXT, "stop", repeats=True)
    escapes: bool = flag("-e --escape", SWITCH, True,
        "Read backslash escapes in stop strings and DRY breakers.", off="--no-escape")
    grammar: str | None = _default("--grammar", text("GBNF"), "grammar")
    grammar_from_file: str | None = _default("--grammar-file", FILE_TEXT, "grammar")
    json_schema: dict[str, Any] | None = _default("-j --json-schema", JSON_OBJECT, "json_schema")
    json_schema_from_file: dict[str, Any] | None = _default("-jf --json-schema-file", JSON_FILE, "json_schema")
    cache_prompt: bool | None = _default("--cache-prompt", SWITCH, "cache_prompt",
        env="CACHE_PROMPT", off="--no-cache-prompt")
    special: bool = flag("-sp --special", SWITCH, False, "Print control tokens in output.")
    suffix_first: bool = flag("--spm-infill", SWITCH, False, "Fill in the middle with the suffix before the prefix.")


@dataclass(frozen=True)
class ChatFlags:
    """Chat and embeddings"""

    chat_template: str | None = flag("--chat-template", text("JINJA|NAME"), None,
        "Jinja text or a built-in name. Without it, the GGUF's template, else ChatML.", env="CHAT_TEMPLATE")
    chat_template_from_file: str | None = flag("--chat-template-file", FILE_TEXT, None,
        "The same from a file.", env="CHAT_TEMPLATE_FILE")
    chat_template_kwargs: dict[str, Any] | None = flag("--chat-template-kwargs", JSON_OBJECT, None,
        "Variables for the template.", env="CHAT_TEMPLATE_KWARGS $LLAMA_CHAT_TEMPLATE_KWARGS", repeats=True)
    jinja: bool = flag("--jinja", SWITCH, True,
        "Only built-in names go without Jinja; --no-jinja only warns.", env="JINJA", off="--no-jinja")
    prefill_assistant: bool = flag("--prefill-assistant", SWITCH, True,
        "Continue a last assistant message.", env="PREFILL_ASSISTANT", off="--no-prefill-assistant")
    reasoning_format: str = flag("--reasoning-format", one_of(*REASONING_FORMATS), "auto",
        "none leaves thoughts in `content`; the others move them to `reasoning_content`.", env="THINK")
    reasoning: str = flag("-rea --reasoning", ON_OFF_AUTO, "auto", "Whether the model thinks.", env="REASONING")
    reasoning_effort: str = flag("--reasoning-effort", text("LEVEL"), "default",
        "The template's `reasoning_effort`, such as low or high; default leaves it unset.", env="REASONING_EFFORT")
    reasoning_budget: int = flag("--reasoning-budget", integer(-1), -1,
        "Most thinking tokens; -1 is no limit.", env="THINK_BUDGET")
    reasoning_budget_message: str = flag("--reasoning-budget-message", text("MESSAGE"), "",
        "The last words of thoughts that have spent their budget.", env="THINK_BUDGET_MESSAGE")
    preserves_reasoning: bool | None = flag("--reasoning-preserve", SWITCH, None,
        "The template's `preserve_reasoning`: whether earlier turns keep their thoughts.",
        env="REASONING_PRESERVE", off="--no-reasoning-preserve")
    skips_chat_parsing: bool = flag("--skip-chat-parsing", SWITCH, False,
        "Leave thoughts and tool calls in `content`, as the model wrote them.",
        env="SKIP_CHAT_PARSING", off="--no-skip-chat-parsing")
    embeddings: bool = flag("--embedding --embeddings", SWITCH, False,
        "Turn the embedding routes on. They are on anyway for a model made for them.", env="EMBEDDINGS")
    reranking: bool = flag("--rerank --reranking", SWITCH, False,
        "The same as --pooling rank, which a reranker does not need.", env="RERANKING")
    pooling: str | None = flag("--pooling", one_of("none", "mean", "cls", "last", "rank"), None,
        "How tokens become one embedding. Without it, the model's, else none.", env="POOLING")
    embd_normalize: int | None = flag("--embd-normalize", integer(-1), None,
        "-1 none, 0 scaled to int16, otherwise that p-norm. Without it 2, unit length, unless the model's checkpoint "
        "does not normalise.")


@dataclass(frozen=True)
class HttpFlags:
    """HTTP"""

    hosts: tuple[str, ...] = flag("--host", csv_row("ADDRESS,..."), ("127.0.0.1",),
        "Addresses to listen on. One ending in .sock is a Unix socket.", env="HOST")
    port: int = flag("--port", integer(0, 65535), 9931, "0 picks a free port.", env="PORT")
    reuse_port: bool = flag("--reuse-port", SWITCH, False,
        "Share the port with other servers (SO_REUSEPORT). Each takes requests only while it can serve them.",
        env="REUSE_PORT")
    api_prefix: str = flag("--api-prefix", text("/PATH"), "", "A prefix for all routes.", env="API_PREFIX")
    timeout_s: int = flag("-to --timeout", integer(1, 2_000_000), 3600, "Seconds a socket may stall.", env="TIMEOUT")
    ping_interval_s: float = flag("--sse-ping-interval", number(-1), 30,
        "Seconds of silence in a stream before a ping; -1 is never.", env="SSE_PING_INTERVAL")
    drain_s: float = flag("--drain-seconds", number(0), 8,
        "Seconds that open requests get to finish after SIGTERM.", env="$MANYSLOT_DRAIN_SECONDS")
    stall_s: float = flag("--stall-seconds", number(0), 120,
        "The server exits if the engine has work but makes no progress for so long; 0 is never.",
        env="$MANYSLOT_STALL_SECONDS")
    api_keys: tuple[str, ...] = flag("--api-key", KEYS, (),
        "Keys that requests must carry, as a row of CSV.", env="$LLAMA_API_KEY API_KEY", repeats=True)
    key_files: tuple[KeyFile, ...] = flag("--api-key-file", KEY_FILE, (),
        "More keys, one on each line, each perhaps followed by name=NAME, requests=N and tokens=N (see "
        "deployment.md). A line that starts with # is a comment. SIGHUP reads the file again.",
        env="API_KEY_FILE $LLAMA_API_KEY_FILE", repeats=True)
    keys_share: bool = flag("--api-keys-share", SWITCH, False,
        "All keys are one user: they share the prefix cache and the slots.", env="$MANYSLOT_API_KEYS_SHARE")
    ssl_key_file: str | None = flag("--ssl-key-file", path("FILE"), None, "PEM key for HTTPS.", env="SSL_KEY_FILE")
    ssl_cert_file: str | None = flag("--ssl-cert-file", path("FILE"), None,
        "PEM certificate for HTTPS.", env="SSL_CERT_FILE")
    cors_origins: tuple[str, ...] = flag("--cors-origins", separated("ORIGIN,..."), (),
        "Origins that browsers may call from; * is any, localhost the same origin only. Without it: any if a key is "
        "set, else only pages on this machine.", env="CORS_ORIGINS")
    cors_methods: str = flag("--cors-methods", text("LIST"), "GET, POST, DELETE, OPTIONS",
        "Methods that they may use.", env="CORS_METHODS")
    cors_headers: str = flag("--cors-headers", text("LIST"), "*", "Headers that they may send.", env="CORS_HEADERS")
    cors_credentials: bool = flag("--cors-credentials", SWITCH, True,
        "Whether they may send credentials.", env="CORS_CREDENTIALS", off="--no-cors-credentials")
    endpoint_metrics: bool = flag("--metrics", SWITCH, False, "Serve GET /metrics.", env="ENDPOINT_METRICS")
    endpoint_slots: bool = flag("--slots", SWITCH, True, "Serve GET /slots and GET /status.",
        env="ENDPOINT_SLOTS", off="--no-slots")
    endpoint_props: bool = flag("--props", SWITCH, False, "Serve POST /props.", env="ENDPOINT_PROPS")
    slot_save_path: str | None = flag("--slot-save-path", path("FOLDER"), None,
        "Where slots are saved. Turns save, restore and erase on.", env="SLOT_SAVE_PATH")
    ui: bool = flag("--ui --webui", SWITCH, True, "Serve the page at /.",
        env="UI WEBUI", off="--no-ui --no-webui")

    @property
    def api_keys_from_file(self) -> tuple[str, ...]:
        return tuple(line.secret for file in self.key_files for line in file.lines)


@dataclass(frozen=True)
class LogFlags:
    """Logs and help"""

    verbose: bool = flag("-v --verbose --log-verbose", SWITCH, False, "Log everything.")
    verbosity: int = flag("-lv --verbosity --log-verbosity", integer(), 3,
        "1 errors, 2 warnings, 3 information, 4 debugging.", env="LOG_VERBOSITY $LLAMA_LOG_VERBOSITY")
    log_file: str | None = flag("--log-file", path("FILE"), None,
        "Also append the log to a file, which SIGHUP opens again.", env="LOG_FILE $LLAMA_LOG_FILE")
    log_json: bool = flag("--log-jsonl", SWITCH, False,
        "Log one JSON object on each line, to standard output.", env="LOG_JSONL", off="--no-log-jsonl")
    log_disable: bool = flag("--log-disable", SWITCH, False, "Log nothing.")
    version: bool = flag("--version", SWITCH, False, "Print the version, and exit.")
    help: bool = flag("-h --help --usage", SWITCH, False, "Print the flags, and exit.")


# fmt: on


@dataclass(frozen=True)
class Config(
    ModelFlags,
    CapacityFlags,
    DraftFlags,
    ProcessorFlags,
    GpuFlags,
    LlamaCppFlags,
    RequestFlags,
    ChatFlags,
    HttpFlags,
    LogFlags,
):
    """Holds the settings of the command line and the environment. A `..._from_file` field holds the file's content."""

    @property
    def only_prints(self) -> bool:
        return self.help or self.version or self.list_devices
