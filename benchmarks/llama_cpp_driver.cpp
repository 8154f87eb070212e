// Times llama.cpp, or ik_llama.cpp with -DIK, through its C API. llama_cpp_peer.py builds and runs it.
//
// Arguments: MODEL THREADS ROWS CONTEXT FLASH_ATTENTION KV_TYPE UNIFIED_CACHE REPACK UBATCH. It then reads lines:
//   prefill N   empties the cache, runs a random prompt of N tokens for each row, and samples a token for each
//   decode N    drops what an earlier `decode` added, and takes N steps
// and answers each with its seconds. Sampling is top-50, by the library's own sampler.

#include <chrono>
#include <cstdlib>
#include <iostream>
#include <random>
#include <string>
#include <vector>

#include "llama.h"

constexpr int BATCH = 2048, TOP_K = 50;

int main(int, char **argv) {
    const int threads = atoi(argv[2]), rows = atoi(argv[3]);
    const bool flash_attention = atoi(argv[5]), repack = atoi(argv[8]);
    const std::string kv_name = argv[6];
    llama_log_set([](ggml_log_level, const char *, void *) {}, nullptr);
    llama_backend_init();
    auto model_params = llama_model_default_params();
    auto params = llama_context_default_params();
    params.n_ctx = rows * atoi(argv[4]), params.n_seq_max = rows, params.n_batch = BATCH, params.n_ubatch = atoi(argv[9]);
    params.n_threads = params.n_threads_batch = threads;
    params.type_k = params.type_v = kv_name == "q8_0" ? GGML_TYPE_Q8_0 : kv_name == "bf16" ? GGML_TYPE_BF16 : GGML_TYPE_F16;
#ifdef IK
    model_params.use_mmap = false, model_params.repack_tensors = repack, model_params.merge_qkv = true;
    params.flash_attn = flash_attention, params.graph_reuse = true;
#else
    model_params.load_mode = LLAMA_LOAD_MODE_NONE, model_params.use_extra_bufts = repack;
    params.flash_attn_type = llama_flash_attn_type(flash_attention), params.kv_unified = atoi(argv[7]);
#endif
    llama_model *model = llama_model_load_from_file(argv[1], model_params);
    llama_context *context = model ? llama_init_from_model(model, params) : nullptr;
    if (!context) return 1;

#ifdef IK
    const int vocab = llama_n_vocab(model);
    std::vector<llama_token_data> candidates(vocab);
    const auto truncate = [&](int length) { length ? (void)llama_kv_cache_seq_rm(context, -1, length, -1) : llama_kv_cache_clear(context); };
    const auto sample = [&](int index) {
        const float *logits = llama_get_logits_ith(context, index);
        for (int token = 0; token < vocab; token++) candidates[token] = {token, logits[token], 0};
        llama_token_data_array array{};
        array.data = candidates.data(), array.size = vocab;
        llama_sample_top_k(context, &array, TOP_K, 1);
        return llama_sample_token(context, &array);
    };
#else
    const int vocab = llama_vocab_n_tokens(llama_model_get_vocab(model));
    llama_sampler *sampler = llama_sampler_chain_init(llama_sampler_chain_default_params());
    llama_sampler_chain_add(sampler, llama_sampler_init_top_k(TOP_K));
    llama_sampler_chain_add(sampler, llama_sampler_init_dist(0));
    const auto truncate = [&](int length) {
        length ? (void)llama_memory_seq_rm(llama_get_memory(context), -1, length, -1) : llama_memory_clear(llama_get_memory(context), false);
    };
    const auto sample = [&](int index) { return llama_sampler_sample(sampler, context, index); };
#endif

    llama_batch batch = llama_batch_init(BATCH, 0, 1);
    batch.n_tokens = 0;
    std::vector<llama_token> last(rows);
    const auto run = [&] {
        if (batch.n_tokens && llama_decode(context, batch)) exit(1);
        for (int i = 0; i < batch.n_tokens; i++)
            if (batch.logits[i]) last[batch.seq_id[i][0]] = sample(i);
        batch.n_tokens = 0;
    };
    const auto add = [&](llama_token token, int position, int row, bool needs_logits) {
        if (batch.n_tokens == BATCH) run();
        const int i = batch.n_tokens++;
        batch.token[i] = token, batch.pos[i] = position, batch.n_seq_id[i] = 1, batch.seq_id[i][0] = row, batch.logits[i] = needs_logits;
    };

    std::mt19937 random;
    std::string command;
    for (int count, prompt_length = 0, has_decoded = false; std::cin >> command >> count; has_decoded = command == "decode") {
        if (command == "prefill") truncate(0);
        else if (has_decoded) truncate(prompt_length);
        const auto started = std::chrono::steady_clock::now();
        if (command == "prefill") {
            prompt_length = count;
            for (int row = 0; row < rows; row++)
                for (int i = 0; i < count; i++) add(random() % vocab, i, row, i == count - 1);
            run();
        } else for (int step = 0; step < count; step++) {
            for (int row = 0; row < rows; row++) add(last[row], prompt_length + step, row, true);
            run();
        }
        std::cout << "\nseconds " << std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count() << std::endl;
    }
}
