// An RMS norm of each attention head of 128 channels, and its rotation by the token's position.

struct Heads {
    const uint4* x;               // [batch, tokens, heads, 16 chunks], in fp16 or bf16
    uint4* out;                   // the same
    const unsigned short* gain;   // [128]
    const float* epsilon;         // [1]
    const float* own;             // [batch, tokens, channels]: the table with each channel's own factor; or null
    const float* other;           // likewise, with that for its partner
    const int* places;            // [3, 128]: where a channel's two factors are in those, and the sign of the second
    long long x_row, x_token, out_row, out_token;  // strides, in chunks
    long long table_row, table_token;              // strides, in values
    int heads, partner, is_bf16;  // Channel i is rotated together with i ^ partner, which is 1 or 64.
};

// A block of 128 threads takes one token, and each half of a warp a head at a time.
extern "C" __global__ void normalise_heads(Heads h) {
    __shared__ float own[8][16], other[8][16];  // with the gains, by a channel's place in its chunk
    const int channel = threadIdx.x, chunk = threadIdx.x % 16;
    float mine = values_of(h.is_bf16, h.gain[channel]).x, partners = 0;
    if (h.own) {
        const long long start = blockIdx.y * h.table_row + blockIdx.x * h.table_token;
        mine *= h.own[start + h.places[channel]];
        partners = h.other[start + h.places[128 + channel]] * h.places[256 + channel];
        partners *= values_of(h.is_bf16, h.gain[channel ^ h.partner]).x;
    }
    own[channel % 8][channel / 8] = mine, other[channel % 8][channel / 8] = partners;
    __syncthreads();

    const uint4* x = h.x + blockIdx.y * h.x_row + blockIdx.x * h.x_token;
    uint4* out = h.out + blockIdx.y * h.out_row + blockIdx.x * h.out_token;
    const unsigned half = 0xffffu << (threadIdx.x & 16);
    const float epsilon = *h.epsilon;
    for (int index = threadIdx.x; index < 16 * h.heads; index += 128) {
        const uint4 loaded = x[index];
        unsigned pairs[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
        float2 rotated[4];
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float2 v = values_of(h.is_bf16, pairs[i]);
            const float2 p = h.partner == 64 ? values_of(h.is_bf16, __shfl_xor_sync(half, pairs[i], 8))
                                             : make_float2(v.y, v.x);
            squares += v.x * v.x + v.y * v.y;
            rotated[i] = make_float2(v.x * own[2 * i][chunk] + p.x * other[2 * i][chunk],
                                     v.y * own[2 * i + 1][chunk] + p.y * other[2 * i + 1][chunk]);
        }
        for (int distance = 8; distance; distance /= 2) squares += __shfl_xor_sync(half, squares, distance);
        const float factor = rsqrtf(squares / 128 + epsilon);
#pragma unroll
        for (int i = 0; i < 4; i++) pairs[i] = pair_of(h.is_bf16, rotated[i].x * factor, rotated[i].y * factor);
        out[index] = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    }
}
