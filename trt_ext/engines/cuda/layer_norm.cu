// Adds a product and its bias to a transformer's residual stream, and normalises the sum. All is fp16.

struct Sum {
    const uint4 *product, *stream, *offset, *gain, *bias;  // two of [rows, channels], then three of [channels]
    uint4 *sum, *normalised;
    int rows, chunks;  // a chunk is eight channels
};

struct Eight {
    float values[8];

    __device__ Eight(uint4 chunk) {
        unsigned pairs[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
        for (int i = 0; i < 8; i++) values[i] = widened(pairs[i / 2] >> 16 * (i % 2));
    }

    __device__ uint4 rounded() const {
        const float* v = values;
        return make_uint4(packed(v[0], v[1]), packed(v[2], v[3]), packed(v[4], v[5]), packed(v[6], v[7]));
    }
};

// A warp holds one row, `HELD` chunks in each thread. Past the row's end a thread repeats the last chunk, and drops it.
template <int HELD> __device__ void add_and_normalise(const Sum& s) {
    int row = blockIdx.x * 4 + threadIdx.x / 32, lane = threadIdx.x % 32;
    if (row >= s.rows) return;
    size_t origin = (size_t)row * s.chunks;
    uint4 held[HELD], more[HELD];
#pragma unroll
    for (int k = 0; k < HELD; k++) {
        int chunk = min(lane + 32 * k, s.chunks - 1);
        held[k] = __ldg(s.product + origin + chunk), more[k] = __ldg(s.stream + origin + chunk);
    }
    float total = 0, squares = 0;
#pragma unroll
    for (int k = 0; k < HELD; k++)
        if (int chunk = lane + 32 * k; chunk < s.chunks) {
            Eight x(held[k]), stream(more[k]), offset(__ldg(s.offset + chunk));
#pragma unroll
            for (int i = 0; i < 8; i++) total += x.values[i] += offset.values[i] + stream.values[i];
            s.sum[origin + chunk] = held[k] = x.rounded();
        }
    float mean = summed(total) / (8 * s.chunks);
#pragma unroll
    for (int k = 0; k < HELD; k++)
        if (lane + 32 * k < s.chunks) {
            Eight x(held[k]);
#pragma unroll
            for (int i = 0; i < 8; i++) squares += (x.values[i] - mean) * (x.values[i] - mean);
        }
    float spread = rsqrtf(summed(squares) / (8 * s.chunks) + 1e-5f);
#pragma unroll
    for (int k = 0; k < HELD; k++)
        if (int chunk = lane + 32 * k; chunk < s.chunks) {
            Eight x(held[k]), gain(__ldg(s.gain + chunk)), bias(__ldg(s.bias + chunk));
#pragma unroll
            for (int i = 0; i < 8; i++) x.values[i] = (x.values[i] - mean) * spread * gain.values[i] + bias.values[i];
            s.normalised[origin + chunk] = x.rounded();
        }
}

// They are named for the most channels that they take.
extern "C" __global__ void __launch_bounds__(128) layer_norm_768(Sum s) { add_and_normalise<3>(s); }
extern "C" __global__ void __launch_bounds__(128) layer_norm_1536(Sum s) { add_and_normalise<6>(s); }
