// The float32 matmul's arguments, and its work for one thread. The experts' backward pass uses them too.

#define F32_PANEL 16  // outputs

typedef struct {
    const float *x, *panels, *bias;
    float *out;
    int64_t rows, inputs, outputs, gelu, isa, bf16, threads;
} MatmulArgs;

// Computes panels [first, last) of the output, for all rows.
void multiply_f32_slice(const MatmulArgs *p, int64_t first, int64_t last);
