// ik_llama.cpp's turn in larger_than_ram.py, which compiles this file. Its own llama-bench would
// feed it random tokens, and those choose other experts than a text does.
//
// The arguments are: whether to prefetch (0 or 1), the file, the threads, the prompt's length, and
// all the ids.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "llama.h"

int main(int count, char **arguments) {
    const bool prefetch = atoi(arguments[1]);
    const int threads = atoi(arguments[3]), prompt = atoi(arguments[4]);
    std::vector<llama_token> ids;
    for (int n = 5; n < count; n++) ids.push_back(atoi(arguments[n]));
    setvbuf(stdout, nullptr, _IOLBF, 0);
    puts("");

    llama_backend_init();
    llama_model_params loading = llama_model_default_params();
    loading.n_gpu_layers = 0;
    loading.defer_experts = true;  // or it would first read the whole file
    llama_model *model = llama_model_load_from_file(arguments[2], loading);
    llama_context_params running = llama_context_default_params();
    running.n_ctx = running.n_batch = ids.size();
    running.n_threads = running.n_threads_batch = threads;
    running.prefetch_experts = prefetch;
    llama_context *context = model ? llama_init_from_model(model, running) : nullptr;
    if (!context) return 1;
    printf("mapped, with --defer-experts%s\n", prefetch ? " and --prefetch-experts" : "");

    for (int at = 0, size = prompt; at < (int)ids.size(); at += size, size = 1) {
        if (llama_decode(context, llama_batch_get_one(&ids[at], size, at, 0))) return 1;
        const float *logits = llama_get_logits_ith(context, -1);
        printf("%d\n", (int)(std::max_element(logits, logits + llama_n_vocab(model)) - logits));
    }
}
