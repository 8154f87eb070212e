// Replays recorded calls of the C kernels in order, and stands in for torch's gather of rows among them.

#include <stdint.h>
#include <string.h>

typedef struct {
    void (*function)(void *);
    void *arguments;
} Call;

void run_calls(const Call *calls, int count) {
    for (int i = 0; i < count; i++) calls[i].function(calls[i].arguments);
}

typedef struct {
    char *out;
    const char *source;
    const int64_t *indices;
    int64_t *is_out_of_range;
    int64_t count, source_rows, source_stride, row_bytes;
} GatherArgs;

void gather_rows(const GatherArgs *g) {
    for (int64_t i = 0; i < g->count; i++)
        if (g->indices[i] < 0 || g->indices[i] >= g->source_rows) *g->is_out_of_range = 1;
        else memcpy(g->out + i * g->row_bytes, g->source + g->indices[i] * g->source_stride, g->row_bytes);
}
