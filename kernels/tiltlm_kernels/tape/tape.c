// Replays recorded calls of the C kernels in order.

typedef struct {
    void (*function)(void *);
    void *arguments;
} Call;

void run_calls(const Call *calls, int count) {
    for (int i = 0; i < count; i++) calls[i].function(calls[i].arguments);
}
