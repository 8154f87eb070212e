// Runs recorded calls of the other loops, one after another.

typedef struct {
    void (*function)(void *);
    void *arguments;
} Call;

void run_calls(const Call *calls, int count) {
    for (int at = 0; at < count; at++) calls[at].function(calls[at].arguments);
}
