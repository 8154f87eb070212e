// A plain C model of the AMX instructions that the kernels use, after Intel's Software Developer's Manual.
//
// On a CPU without AMX each of them raises SIGILL. The handler here decodes the instruction, carries it out and steps
// over it, so the tests run the very machine code that ships. What real hardware would fault on, it counts.

#define _GNU_SOURCE
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

typedef union {
    int8_t bytes[16][64];
    uint16_t halves[16][32];
    int32_t ints[16][16];
    float floats[16][16];
} Tile;

static __thread struct {
    bool is_configured;
    int rows[8], row_bytes[8];
    Tile tiles[8];
} amx;

_Atomic int products, faults, configured_threads;
int product_error;  // added to each product's first sum, to stand for a broken CPU or kernel
static struct sigaction previous;

static float widen(uint16_t half) {
    const union { uint32_t bits; float value; } x = {(uint32_t)half << 16};
    return x.value;
}

static void configure(const uint8_t *config) {
    faults += config[0] != 1;  // the palette
    for (int i = 1; i < 16; i++) faults += config[i] != 0;
    for (int i = 0; i < 16; i++) {
        const int row_bytes = config[16 + 2 * i] | config[17 + 2 * i] << 8, rows = config[48 + i];
        faults += i < 8 ? row_bytes > 64 || rows > 16 || !rows != !row_bytes : row_bytes || rows;
        if (i < 8) amx.rows[i] = rows, amx.row_bytes[i] = row_bytes;
    }
    memset(amx.tiles, 0, sizeof amx.tiles);
    configured_threads += !amx.is_configured, amx.is_configured = true;
}

static bool is_valid(int tile) { return amx.is_configured && tile < 8 && amx.rows[tile] && amx.row_bytes[tile] % 4 == 0; }

static void multiply(int c, int a, int b, bool bf16) {
    const bool fits = is_valid(a) && is_valid(b) && is_valid(c) && a != b && a != c && b != c && amx.rows[c] == amx.rows[a] &&
                      amx.row_bytes[c] == amx.row_bytes[b] && amx.row_bytes[a] / 4 == amx.rows[b];
    if (!fits) return (void)faults++;
    Tile *sums = amx.tiles + c, *left = amx.tiles + a, *right = amx.tiles + b;
    for (int m = 0; m < amx.rows[c]; m++)
        for (int n = 0; n < amx.row_bytes[c] / 4; n++) {
            float even = 0, odd = 0;
            for (int k = 0; k < amx.rows[b]; k++)
                if (bf16) {
                    even += widen(left->halves[m][2 * k]) * widen(right->halves[k][2 * n]);
                    odd += widen(left->halves[m][2 * k + 1]) * widen(right->halves[k][2 * n + 1]);
                } else {
                    for (int i = 0; i < 4; i++) sums->ints[m][n] += left->bytes[m][4 * k + i] * right->bytes[k][4 * n + i];
                }
            if (bf16) sums->floats[m][n] += even + odd;
        }
    bf16 ? (sums->floats[0][0] += product_error) : (sums->ints[0][0] += product_error);
    products++;
}

static void execute(int signal, siginfo_t *info, void *context) {
    static const int REGISTERS[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                    REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    enum { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const uint8_t *code = (const uint8_t *)registers[REG_RIP], *end = code + 5;
    if (code[0] != 0xC4 || (code[1] & 31) != 2) abort();  // not a three-byte VEX prefix of map 0F38
    const int high_index = !(code[1] & 64) * 8, high_base = !(code[1] & 32) * 8, third = ~code[2] >> 3 & 15, prefix = code[2] & 3;
    const int opcode = code[3], mod = code[4] >> 6, tile = code[4] >> 3 & 7, rm = code[4] & 7;

    uint8_t *address = 0;
    int64_t stride = 0;  // the scaled index
    if (mod != 3) {
        const int sib = rm == 4 ? *end++ : 4 << 3 | rm, index = high_index + (sib >> 3 & 7);
        if (mod == 2 || (mod == 0 && (sib & 7) == 5)) abort();  // the kernels use no 32-bit displacement
        address = (uint8_t *)registers[REGISTERS[high_base + (sib & 7)]] + (mod == 1 ? (int8_t)*end++ : 0);
        if (index != 4) stride = registers[REGISTERS[index]] << (sib >> 6);
    }
    registers[REG_RIP] = (greg_t)end;

    if (opcode == 0x49 && prefix == NO_PREFIX && mod != 3) {  // LDTILECFG
        configure(address + stride);
    } else if (opcode == 0x49 && prefix == NO_PREFIX) {  // TILERELEASE
        configured_threads -= amx.is_configured, amx.is_configured = false;
    } else if (!is_valid(tile)) {
        faults++;
    } else if ((opcode == 0x49 || opcode == 0x4B) && prefix == PREFIX_F2) {  // TILEZERO and TILELOADD
        memset(amx.tiles + tile, 0, sizeof(Tile));
        for (int row = 0; address && row < amx.rows[tile]; row++) memcpy(amx.tiles[tile].bytes[row], address + row * stride, amx.row_bytes[tile]);
    } else if (opcode == 0x4B && prefix == PREFIX_F3) {  // TILESTORED
        for (int row = 0; row < amx.rows[tile]; row++) memcpy(address + row * stride, amx.tiles[tile].bytes[row], amx.row_bytes[tile]);
    } else if ((opcode == 0x5E && prefix == PREFIX_F2) || (opcode == 0x5C && prefix == PREFIX_F3)) {  // TDPBSSD and TDPBF16PS
        multiply(tile, rm, third, opcode == 0x5C);
    } else {
        abort();
    }
}

void install(void) { sigaction(SIGILL, &(struct sigaction){.sa_sigaction = execute, .sa_flags = SA_SIGINFO}, &previous); }
void uninstall(void) { sigaction(SIGILL, &previous, 0); }
