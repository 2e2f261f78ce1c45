// llama.cpp's model, without its classes for each architecture. Those build graphs, and are most of its source.

#include "llama-model.h"

#define llama_model_create llama_model_create_with_graph
#include "llama-model.cpp"
#undef llama_model_create

struct model_without_graph : llama_model_base {
    using llama_model_base::llama_model_base;

    // Of what an architecture adds to the common sizes, the quantiser reads only this. Llama is what manyslot converts.
    void load_arch_hparams(llama_model_loader &) override {
        const bool is_grouped = hparams.n_head() != hparams.n_head_kv();
        if (arch == LLM_ARCH_LLAMA && hparams.n_layer() == 80 && hparams.n_expert != 8 && is_grouped) {
            type = LLM_TYPE_70B;
        }
    }

    void load_arch_tensors(llama_model_loader &) override { refuse(); }

    std::unique_ptr<llm_graph_context> build_arch_graph(const llm_graph_params &) const override { refuse(); }

    [[noreturn]] static void refuse() { throw std::runtime_error("this build of llama.cpp has no engine"); }
};

llama_model * llama_model_create(llama_model_loader & loader, const llama_model_params & params) {
    if (loader.get_arch() == LLM_ARCH_UNKNOWN) {
        throw std::runtime_error("unknown model architecture: '" + loader.get_arch_name() + "'");
    }
    llama_model * model = new model_without_graph(params);
    model->arch = loader.get_arch();
    return model;
}
