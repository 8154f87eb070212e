// Shares out a grouped matmul among the threads, whatever the weights' format. moe/__init__.py gives the shapes.
//
// A task is one expert's rows times a range of its panels. Experts differ in their rows, so threads take tasks from a
// queue. They meet only at its end, and a sum is the same whichever thread computes it.

#include <stdatomic.h>

#ifdef __APPLE__
#include <dispatch/dispatch.h>
#endif

#define TASKS_PER_THREAD 32
#define READ_COST 4  // reading a weight from memory takes about as long as multiplying this many rows by it

typedef struct {
    const char *x, *values;
    const uint16_t *scales;  // this, the next two, `tokens` and `quantised_x` are for quantised weights
    const uint8_t *zero_points;
    const float *input_scales;
    const char *bias;
    char *out;
    const int32_t *starts, *tokens;
    void *quantised_x, *buffers;  // each thread has a buffer: for `chunk_rows` quantised rows, or for transposed weights
    int64_t x_rows, experts, inputs, outputs, isa;
    int64_t bits, group_size, chunk_rows;  // of quantised weights
    int64_t bf16, threads;
} GroupedArgs;

typedef struct {
    int64_t expert, start, rows, first_panel, last_panel, thread;
} Task;

typedef struct {
    const GroupedArgs *args;
    void (*multiply)(const GroupedArgs *, Task);
    int64_t panels, task_cost;
    _Atomic int64_t next;
} TaskQueue;

static int64_t expert_cost(const GroupedArgs *g, int64_t expert) {
    const int64_t rows = g->starts[expert + 1] - g->starts[expert];
    return rows ? (rows + READ_COST) * g->outputs : 0;
}

static void take_tasks(void *argument, size_t thread) {
    TaskQueue *queue = argument;
    const GroupedArgs *g = queue->args;
    int64_t index = queue->next++;  // counted from the current expert's first task
    for (int64_t expert = 0, passed = 0; expert < g->experts; expert++) {
        const int64_t start = g->starts[expert], rows = g->starts[expert + 1] - start, panels = queue->panels;
        if (!rows) continue;
        const int64_t wanted = (expert_cost(g, expert) + queue->task_cost - 1) / queue->task_cost;
        const int64_t tasks = wanted < panels ? wanted : panels;
        for (; index < tasks; index = queue->next++ - passed)
            queue->multiply(g, (Task){expert, start, rows, panels * index / tasks, panels * (index + 1) / tasks, thread});
        index -= tasks, passed += tasks;
    }
}

// Calls `multiply` on tasks that together cover all `panels` of each expert that has rows.
static void run_tasks(const GroupedArgs *g, int64_t panels, void (*multiply)(const GroupedArgs *, Task)) {
    int64_t cost = 0;
    for (int64_t expert = 0; expert < g->experts; expert++) cost += expert_cost(g, expert);
    TaskQueue queue = {g, multiply, panels, 1 + cost / (TASKS_PER_THREAD * g->threads), 0};
#ifdef __APPLE__  // whose compiler has no OpenMP
    dispatch_apply_f(g->threads, dispatch_get_global_queue(DISPATCH_QUEUE_PRIORITY_DEFAULT, 0), &queue, take_tasks);
#else
#pragma omp parallel for num_threads(g->threads)
    for (int64_t thread = 0; thread < g->threads; thread++) take_tasks(&queue, thread);
#endif
}
