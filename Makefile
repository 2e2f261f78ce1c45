PYTHON ?= python3
BIN := .venv/bin
export MANYSLOT_GPU := $(GPU)

# The default model is served unless ARGS or the environment names another.
# It names Q4_0, because this model's rows are no multiple of 256: its Q4_K_M is mostly Q5_0 and Q8_0, which are slower.
DEFAULT_MODEL := HuggingFaceTB/SmolLM2-360M-Instruct:Q4_0
PRINT_DEFAULT_MODEL := from manyslot.server.model.resolve import resolve_model; \
    print(resolve_model(None, "$(DEFAULT_MODEL)", None, None, False))
MODEL_FLAGS := -m --model --model=% -hf -hfr --hf-repo --hf-repo=%
NAMES_A_MODEL = $(filter $(MODEL_FLAGS),$(ARGS))$(LLAMA_ARG_MODEL)$(LLAMA_ARG_HF_REPO)

.PHONY: help install install-dev run test lint format test-slow test-install test-converter test-arm test-numa differential
.PHONY: test-amx test-agents test-lm-eval test-page test-systemd test-container test-templates test-router test-rpc test-gpu fuzz soak
.PHONY: test-monitoring test-litellm test-long-contexts

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-16s %s\n", $$1, $$2 }' Makefile

install: ## Set up .venv, with the whole of llama.cpp
	@$(PYTHON) -m scripts.install

install-dev: ## Set up .venv with the tools for tests, lint and plots
	@$(PYTHON) -m scripts.install dev

run: ## Serve a model; ARGS="..." passes flags, and GPU=cuda, rocm or vulkan builds that back end
	@$(PYTHON) -m scripts.install --core
	@exec $(BIN)/manyslot $(if $(NAMES_A_MODEL),,-hf $(DEFAULT_MODEL)) $(ARGS)

test: install-dev ## Run the tests, two files at a time; ARGS="..." goes to pytest
	@$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: install-dev ## Check style, types and the direction of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install-dev ## Mend what ruff can
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

test-slow: install-dev ## Run every slow test (see the needs below), or those in ARGS
	@$(BIN)/pytest -m slow $(ARGS)

fuzz: install-dev ## Feed damaged model files, slot files and requests to their readers, for some minutes
	@$(BIN)/pytest -m slow tests/fuzz $(ARGS)

soak: install ## Load a tiny model's server for 30 minutes with 200 unruly clients; ARGS="--minutes 3" shortens it
	@folder=$$(mktemp -d) && trap 'rm -r "$$folder"' EXIT && $(BIN)/manyslot bench model tiny "$$folder/tiny.gguf" && \
		$(BIN)/manyslot bench soak -m "$$folder/tiny.gguf" $(ARGS)

test-install: install-dev ## Serve from the wheel, the last commit and a new clone; LLAMA_CPP_SOURCE adds its vocabularies
	@$(BIN)/pytest -m slow tests/packaging $(ARGS)

test-converter: install-dev ## Compare with llama.cpp's converter; needs LLAMA_CONVERTER and LLAMA_CONVERTER_PYTHON
	@test -n "$$LLAMA_CONVERTER" || { echo "Set LLAMA_CONVERTER to llama.cpp's convert_hf_to_gguf.py."; exit 1; }
	@$(BIN)/pytest -m slow tests/native/convert tests/native/models/test_families_converted.py \
		tests/native/drafts/test_heads_converted.py $(ARGS)

test-lm-eval: install-dev ## Compare lm-evaluation-harness's scores with transformers'; needs LM_EVAL, its command
	@test -n "$$LM_EVAL" || { echo "Set LM_EVAL to an lm_eval with its api and hf extras."; exit 1; }
	@$(BIN)/pytest -m slow -s tests/clients/test_lm_eval.py $(ARGS)

test-long-contexts: install-dev ## Compare attention with llama.cpp's on trained weights, 4,096 tokens deep
	@$(BIN)/pytest -m slow -s tests/quality/test_long_contexts.py $(ARGS)

test-arm: install-dev ## Run the kernel tests on emulated Arm CPUs; needs qemu-user and mmdebstrap
	@PYTHON=$(BIN)/python bash scripts/test_arm.sh $(ARGS)

test-amx: install-dev ## Run the AMX kernels written out, and on an emulated Xeon; needs binutils and mmdebstrap
	@PYTHON=$(BIN)/python bash scripts/test_amx.sh $(ARGS)

test-page: install-dev ## Run all of the page's tests; needs Chromium
	@$(BIN)/pytest -m '' tests/server/page $(ARGS)

test-systemd: install-dev ## Check the unit and the notify protocol; needs systemd-analyze
	@$(BIN)/pytest -m '' tests/deploy/test_systemd.py $(ARGS)

test-container: install-dev ## Build the image and serve from it; needs root, buildah, mmdebstrap and qemu-user-static
	@$(BIN)/pytest -m slow -s tests/deploy/test_container.py $(ARGS)

test-router: install-dev ## Serve from two replicas behind vllm-router, and kill one
	@$(BIN)/pytest -m slow -s tests/deploy/test_router.py $(ARGS)

test-monitoring: install-dev ## Check the dashboard's queries and the alerts on a loaded server; needs prometheus
	@$(BIN)/pytest -m slow -s tests/deploy/test_monitoring.py $(ARGS)

test-litellm: install-dev ## Serve a chat model and an encoder behind LiteLLM
	@$(BIN)/pytest -m slow tests/deploy/test_litellm.py $(ARGS)

test-agents: install-dev ## Run Codex, Claude Code and the agents SDK against a scripted model; needs npm
	@$(BIN)/pytest -m slow -s tests/clients/test_agents.py $(ARGS)

test-rpc: install-dev ## Offload layers to ggml's RPC device on loopback
	@$(BIN)/pytest -m slow tests/gpu_offload $(ARGS)

test-gpu: install-dev ## The same on a real card, then the benchmark's sweep; needs GPU=cuda, rocm or vulkan
	@MANYSLOT_TEST_GPU=1 $(BIN)/pytest -m slow tests/gpu_offload $(ARGS)
	@$(BIN)/manyslot bench -m "$$($(BIN)/python -c '$(PRINT_DEFAULT_MODEL)')" --flags="-ngl all"

differential: install-dev ## Compare replies with a real llama-server; needs LLAMA_SERVER
	@$(BIN)/pytest -m slow tests/differential $(ARGS)

test-templates: install-dev ## Try every chat template of llama.cpp; needs LLAMA_CPP_SOURCE and LLAMA_SERVER
	@test -n "$$LLAMA_CPP_SOURCE" || { echo "Set LLAMA_CPP_SOURCE to a checkout of llama.cpp."; exit 1; }
	@$(BIN)/pytest -m slow tests/server/chat tests/differential/test_prompts.py $(ARGS)

test-numa: install-dev ## Check where pages lie in an emulated two-node machine; needs qemu-system-x86, busybox-static, cpio
	@PYTHON=$(BIN)/python bash scripts/test_numa.sh
