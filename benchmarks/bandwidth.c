// Reads a buffer as fast as this machine can, with each thread in `streams` places at once. bandwidth.py times it.

#include <stdint.h>

typedef int64_t Line __attribute__((vector_size(64)));

int64_t read_lines(const Line *lines, int64_t count, int64_t threads, int64_t streams, int64_t prefetch_ahead) {
    const int64_t length = count / threads / streams;
    int64_t total = 0;
#pragma omp parallel for num_threads(threads) reduction(+ : total)
    for (int64_t thread = 0; thread < threads; thread++) {
        Line sum = {0};
        for (int64_t i = 0; i < length; i += 4)
            for (int64_t stream = thread * streams; stream < (thread + 1) * streams; stream++)
                for (const Line *line = lines + stream * length + i, *end = line + 4; line < end; line++) {
                    if (prefetch_ahead) __builtin_prefetch(line + prefetch_ahead);
                    sum += *line;
                }
        for (int i = 0; i < 8; i++) total += sum[i];
    }
    return total;
}
