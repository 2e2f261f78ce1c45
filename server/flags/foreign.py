"""llama-server's other flags. Those that only tune speed, memory or logs are ignored; the rest are refused."""

from enum import Enum
from typing import Final, NamedTuple


class Treatment(Enum):
    SILENT = "Accepted"
    WARN = "Ignored with a warning"
    REFUSE = "Refused"


class Foreign(NamedTuple):
    """Each entry of `flags` is spellings joined by `|`, then one `=` for each value, then `@VARIABLE` if it has one."""

    treatment: Treatment
    reason: str
    flags: str


class ForeignFlag(NamedTuple):
    names: tuple[str, ...]
    values: int
    variable: str
    group: Foreign


PROMPT_NAMES: Final = ("-p", "--prompt")
GROUPS: Final = (
    Foreign(
        Treatment.SILENT,
        "this is how manyslot always works",
        """-cb|--cont-batching --no-context-shift -e|--escape --no-mmproj|--no-mmproj-auto --no-mmproj-offload
        --no-ui-mcp-proxy|--no-webui-mcp-proxy -no-ag|--no-agent --no-models-autoload --no-skip-chat-parsing""",
    ),
    Foreign(
        Treatment.WARN,
        "one set of pinned workers (-t) runs one mixed batch",
        """-tb|--threads-batch= --threads-http=@THREADS_HTTP --cpu-strict= --prio= --poll= -Cb|--cpu-mask-batch=
        -Crb|--cpu-range-batch= --cpu-strict-batch= --prio-batch= --poll-batch= -nocb|--no-cont-batching
        -bs|--backend-sampling@BACKEND_SAMPLING""",
    ),
    Foreign(
        Treatment.WARN,
        "all requests share one pool of pages (-c), which is also the prompt cache",
        """--cache-reuse=@CACHE_REUSE -cram|--cache-ram=@CACHE_RAM --cache-idle-slots@CACHE_IDLE_SLOTS
        --no-cache-idle-slots -sps|--slot-prompt-similarity= -ctxcp|--ctx-checkpoints|--swa-checkpoints=@CTX_CHECKPOINTS
        -cms|--checkpoint-min-step=@CHECKPOINT_MIN_SPACING_NT --swa-full@SWA_FULL -dt|--defrag-thold=@DEFRAG_THOLD
        -fitc|--fit-ctx=@FIT_CTX""",
    ),
    Foreign(
        Treatment.WARN,
        "a full context ends the answer with `truncated`, and nothing is cut",
        "--context-shift@CONTEXT_SHIFT --keep=",
    ),
    Foreign(
        Treatment.WARN,
        "-ngl alone decides where weights lie, and they stay there",
        """--no-host@NO_HOST -lzm|--lazy-mode=@LAZY_MODE --check-tensors --op-offload --no-op-offload
        -ot|--override-tensor=@OVERRIDE_TENSOR -cmoe|--cpu-moe@CPU_MOE -ncmoe|--n-cpu-moe=@N_CPU_MOE
        -ncffn|--n-cpu-ffn=@N_CPU_FFN --moe-cache-mib= --moe-cache-cpu-share=
        --sleep-idle-seconds= -dio|--direct-io -ndio|--no-direct-io""",
    ),
    Foreign(
        Treatment.WARN,
        "drafts come from the request's own text, and their length from measured costs",
        """-md|--model-draft|--spec-draft-model=@SPEC_DRAFT_MODEL -hfd|-hfrd|--hf-repo-draft=@SPEC_DRAFT_HF_REPO
        --spec-default --spec-draft-backend-sampling --no-spec-draft-backend-sampling
        -cmoed|--cpu-moe-draft|--spec-draft-cpu-moe --spec-*= --draft*= --*-draft= -td|-tbd|-Cd|-Crd|-Cbd|-cd=
        -ctkd|-ctvd|-otd|-ncmoed|-devd|-ngld= -lcs|--lookup-cache-static= -lcd|--lookup-cache-dynamic=""",
    ),
    Foreign(
        Treatment.WARN,
        "manyslot has its own page and its own log format",
        """--path=@STATIC_PATH --ui-config|--webui-config=@UI_CONFIG
        --ui-config-file|--webui-config-file=@UI_CONFIG_FILE
        --log-colors=@LOG_COLORS --log-prompts-dir= --log-jsonl --no-log-jsonl --log-prefix --no-log-prefix
        --log-timestamps --no-log-timestamps --perf --no-perf""",
    ),
    Foreign(
        Treatment.REFUSE,
        "it changes answers in a way that this release does not support",
        """--lora-init-without-apply --control-vector= --control-vector-scaled=
        --control-vector-layer-range== --rerank|--reranking@RERANKING --spm-infill --no-escape --ple|--shard=@SHARD
        --reasoning-budget-message=@THINK_BUDGET_MESSAGE
        --reasoning-preserve@REASONING_PRESERVE --no-reasoning-preserve --skip-chat-parsing@SKIP_CHAT_PARSING""",
    ),
    Foreign(
        Treatment.REFUSE,
        "manyslot serves one model, named by -m or -hf",
        """-mu|--model-url=@MODEL_URL -dr|--docker-repo=@DOCKER_REPO --fim-qwen-* --*-default
        --models-dir=@MODELS_DIR --models-preset=@MODELS_PRESET --models-autoload --models-*= --connect@CONNECT
        --connect-code=@CONNECT_CODE -cl|--cache-list --completion-bash""",
    ),
    Foreign(
        Treatment.REFUSE,
        "manyslot serves text only",
        """-mm|--mmproj=@MMPROJ -mmu|--mmproj-url=@MMPROJ_URL --mmproj-auto --mmproj-offload -mmdev|--mmproj-device=
        --mtmd-*= --image-*= --video-*= --media-*= --tts-*=""",
    ),
    Foreign(
        Treatment.REFUSE,
        "manyslot runs no agent tools and no MCP servers",
        """--tools=@TOOLS --tools-*= --allow-unauthenticated-tools --mcp-servers-config=@MCP_SERVERS_CONFIG
        --mcp-servers-json=@MCP_SERVERS_JSON -ag|--agent@AGENT --ui-mcp-proxy|--webui-mcp-proxy@UI_MCP_PROXY
        --ui-mcp-proxy-*""",
    ),
)


def flags_of(group: Foreign) -> list[ForeignFlag]:
    entries = (entry.partition("@") for entry in group.flags.split())
    return [
        ForeignFlag(tuple(spelling.rstrip("=").split("|")), spelling.count("="), variable, group)
        for spelling, _, variable in entries
    ]


FOREIGN_FLAGS: Final = [flag for group in GROUPS for flag in flags_of(group)]
