"""llama-server's other flags. Those that only tune speed, memory or logs are ignored; the rest are refused."""

from enum import Enum
from fnmatch import fnmatchcase
from typing import Final, NamedTuple

from manyslot.server.flags.flag import variable_name


class Treatment(Enum):
    SILENT = "Accepted"
    WARN = "Ignored with a warning"
    REFUSE = "Refused"


class Group(NamedTuple):
    """Each entry of `flags` is spellings joined by `|`, then one `=` for each value, then `@VARIABLE` for each one."""

    treatment: Treatment
    reason: str
    flags: str


class ForeignFlag(NamedTuple):
    names: tuple[str, ...]
    values: int
    variables: tuple[str, ...]
    group: Group


PROMPT_NAMES: Final = ("-p", "--prompt")
GROUPS: Final = (
    Group(
        Treatment.SILENT,
        "this is how manyslot always works",
        """-cb|--cont-batching@CONT_BATCHING --no-context-shift --no-mmproj|--no-mmproj-auto --no-mmproj-offload
        --no-ui-mcp-proxy|--no-webui-mcp-proxy -no-ag|--no-agent --no-models-autoload""",
    ),
    Group(
        Treatment.WARN,
        "one set of pinned workers (-t) runs one mixed batch",
        """-tb|--threads-batch= --threads-http=@THREADS_HTTP --cpu-strict= --prio= --poll= -Cb|--cpu-mask-batch=
        -Crb|--cpu-range-batch= --cpu-strict-batch= --prio-batch= --poll-batch= -nocb|--no-cont-batching
        -bs|--backend-sampling@BACKEND_SAMPLING""",
    ),
    Group(
        Treatment.WARN,
        "all requests share one pool of pages (-c), which is also the prompt cache",
        """--cache-reuse=@CACHE_REUSE --cache-idle-slots@CACHE_IDLE_SLOTS
        --no-cache-idle-slots -sps|--slot-prompt-similarity=
        -cpent|--checkpoint-every-n-tokens=@CHECKPOINT_EVERY_NT -dkvc|--dump-kv-cache
        -cms|--checkpoint-min-step=@CHECKPOINT_MIN_SPACING_NT -dt|--defrag-thold=@DEFRAG_THOLD
        -fitc|--fit-ctx=@FIT_CTX""",
    ),
    Group(
        Treatment.WARN,
        "a full context ends the answer with `truncated`, and nothing is cut",
        "--context-shift@CONTEXT_SHIFT --keep=",
    ),
    Group(
        Treatment.WARN,
        "-ngl, --fit and -ot decide where weights lie, and they stay there",
        """--no-host@NO_HOST -lzm|--lazy-mode=@LAZY_MODE --check-tensors
        --moe-cache-mib=@MOE_CACHE_MIB --moe-cache-cpu-share=@MOE_CACHE_CPU_SHARE --sleep-idle-seconds=""",
    ),
    Group(
        Treatment.WARN,
        "drafts are made on the model's own workers and pages, and measured costs decide their length",
        """--spec-replace== --spec-default --spec-draft-backend-sampling --no-spec-draft-backend-sampling
        -cmoed|--cpu-moe-draft|--spec-draft-cpu-moe --spec-*=@SPEC_* --draft*=@DRAFT_* --*-draft=@*_DRAFT
        -td|-tbd|-Cd|-Crd|-Cbd|-Crbd|-cd= -otd|-ncmoed|-devd|-ngld= -lcs|--lookup-cache-static=
        -lcd|--lookup-cache-dynamic=""",
    ),
    Group(
        Treatment.WARN,
        "manyslot has its own page and its own log format",
        """--path=@STATIC_PATH --ui-config|--webui-config=@UI_CONFIG@WEBUI_CONFIG
        --ui-config-file|--webui-config-file=@UI_CONFIG_FILE@WEBUI_CONFIG_FILE
        --ui-mcp-proxy|--webui-mcp-proxy@UI_MCP_PROXY@WEBUI_MCP_PROXY --ui-mcp-proxy-*@UI_MCP_PROXY_*
        --log-colors=@LOG_COLORS@$LLAMA_LOG_COLORS --log-prompts-dir=
        --log-prefix@LOG_PREFIX@$LLAMA_LOG_PREFIX --no-log-prefix --log-timestamps@LOG_TIMESTAMPS@$LLAMA_LOG_TIMESTAMPS
        --no-log-timestamps --perf@PERF --no-perf --verbose-prompt""",
    ),
    Group(
        Treatment.WARN,
        "it only tunes media, speech, agent tools or the router, which manyslot does not have",
        """--mmproj-auto@MMPROJ_AUTO --mmproj-offload@MMPROJ_OFFLOAD -mmdev|--mmproj-device= --mtmd-*=@MTMD_*
        --image-*=@IMAGE_* --video-*=@VIDEO_* --media-path= --media-allow-private-urls@MEDIA_ALLOW_PRIVATE_URLS
        --tts-use-guide-tokens --tts-*= -mv|--model-vocoder= -hfv|-hfrv|--hf-repo-v=@HF_REPO_V
        -hffv|--hf-file-v=@HF_FILE_V --tools-runtime=@TOOLS_RUNTIME
        --allow-unauthenticated-tools@ALLOW_UNAUTHENTICATED_TOOLS --models-autoload@MODELS_AUTOLOAD
        --models-max=@MODELS_MAX --models-memory-margin=@MODELS_MEMORY_MARGIN""",
    ),
    Group(
        Treatment.REFUSE,
        "it changes answers in a way that this release does not support",
        """--lora-init-without-apply --control-vector= --control-vector-scaled=
        --control-vector-layer-range== --ple|--shard=@SHARD""",
    ),
    Group(
        Treatment.REFUSE,
        "manyslot serves one model, named by -m or -hf",
        """-dr|--docker-repo=@DOCKER_REPO --fim-qwen-* --*-default
        --models-dir=@MODELS_DIR --models-preset=@MODELS_PRESET --connect@CONNECT
        --connect-code=@CONNECT_CODE -cl|--cache-list --completion-bash --license""",
    ),
    Group(
        Treatment.REFUSE,
        "manyslot serves text only",
        "-mm|--mmproj=@MMPROJ -mmu|--mmproj-url=@MMPROJ_URL",
    ),
    Group(
        Treatment.REFUSE,
        "manyslot runs no agent tools and no MCP servers",
        """--tools=@TOOLS --mcp-servers-config=@MCP_SERVERS_CONFIG
        --mcp-servers-json=@MCP_SERVERS_JSON -ag|--agent@AGENT""",
    ),
)


def flags_of(group: Group) -> list[ForeignFlag]:
    entries = (entry.split("@") for entry in group.flags.split())
    return [
        ForeignFlag(tuple(names.rstrip("=").split("|")), names.count("="), tuple(map(variable_name, variables)), group)
        for names, *variables in entries
    ]


FOREIGN_FLAGS: Final = [flag for group in GROUPS for flag in flags_of(group)]
_BY_NAME: Final = {name: flag for flag in FOREIGN_FLAGS for name in flag.names}
_BY_VARIABLE: Final = {variable: flag for flag in FOREIGN_FLAGS for variable in flag.variables}


def foreign_flag(name: str) -> ForeignFlag | None:
    """Finds a flag by a spelling or by a variable. An exact name beats a pattern."""
    known = _BY_NAME if name.startswith("-") else _BY_VARIABLE
    return known.get(name) or next((flag for mask, flag in known.items() if fnmatchcase(name, mask)), None)
