// The layout of quantised weights, which __init__.py describes.

#define BLOCK 32
#define PANEL 32
#define MAX_GROUP_SIZE 256

#define BLOCK_BYTES(bits) (BLOCK * PANEL * (bits) / 8)
#define ZERO_POINT_STEPS(bits) (256 >> (bits))
#define PIECES(bits) ((bits) == 6 ? 3 : 1)  // into which a value is cut, if it lies in the high bits of others

// One output's values for four inputs, a byte each. `word` is 0 to 7, and `stored(i)` gives the block's i-th word for
// that output. They may be vectors of uint32, with an output in each lane.
#define UNPACK(stored, word, bits)                                                                                  \
    ((bits) == 8      ? stored(word)                                                                                \
     : (word) < (bits) ? stored(word) & 0x01010101 * ((1 << (bits)) - 1)                                            \
     : (bits) == 4    ? stored((word) - 4) >> 4 & 0x0F0F0F0F                                                        \
                      : (stored(3 * (word) - 18) >> 6 & 0x03030303) | (stored(3 * (word) - 17) >> 4 & 0x0C0C0C0C) | \
                            (stored(3 * (word) - 16) >> 2 & 0x30303030))

// Runs `statement` with `bits` as a constant.
#define WITH_BITS(value, statement)                           \
    if ((value) == 8) { const int bits = 8; statement; }      \
    else if ((value) == 6) { const int bits = 6; statement; } \
    else { const int bits = 4; statement; }
