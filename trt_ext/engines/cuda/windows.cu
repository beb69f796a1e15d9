// A 3x3 weight lies as [channel, tap], and a map's window as [tap, channel]. These bring one into the other's order.
// A thread turns eight channels of nine taps. What is [channel, tap] passes through shared memory, so that a block
// reads or writes it in one run.

struct Windows {
    const uint4* from;
    uint4* to;
    int count, chunks;  // of threads in all, and of them for one window
    int height, width, out_height, out_width, stride, padding;  // only for a map
};

union Tile {
    uint4 chunks[9];
    unsigned short values[72];

    template <int ROWS> __device__ Tile transposed() const {
        Tile result;
#pragma unroll
        for (int i = 0; i < 72; i++) result.values[i] = values[i % ROWS * (72 / ROWS) + i / ROWS];
        return result;
    }
};

// [outputs, channels, 3, 3] -> [outputs, 3, 3, channels]
extern "C" __global__ void __launch_bounds__(128) channels_last(Windows w) {
    __shared__ uint4 staged[128 * 9];
    int index = blockIdx.x * 128 + threadIdx.x;
    Tile tile;
#pragma unroll
    for (int k = 0; k < 9; k++)
        tile.chunks[k] = __ldcs(w.from + min(blockIdx.x * 128 * 9 + k * 128 + threadIdx.x, w.count * 9 - 1));
#pragma unroll
    for (int k = 0; k < 9; k++) staged[k * 128 + threadIdx.x] = tile.chunks[k];
    __syncthreads();
    if (index >= w.count) return;
#pragma unroll
    for (int k = 0; k < 9; k++) tile.chunks[k] = staged[threadIdx.x * 9 + k];
    tile = tile.transposed<8>();
#pragma unroll
    for (int k = 0; k < 9; k++) w.to[(index / w.chunks * 9 + k) * w.chunks + index % w.chunks] = tile.chunks[k];
}

// [batch, height, width, channels] -> [batch, out_height, out_width, channels, 3, 3]
extern "C" __global__ void __launch_bounds__(128) unfold(Windows w) {
    __shared__ uint4 staged[128 * 9];
    int index = min(blockIdx.x * 128 + threadIdx.x, w.count - 1), pixel = index / w.chunks, line = pixel / w.out_width;
    int top = line % w.out_height * w.stride - w.padding, left = pixel % w.out_width * w.stride - w.padding;
    const uint4* map = w.from + line / w.out_height * w.height * w.width * w.chunks + index % w.chunks;
    Tile tile;
#pragma unroll
    for (int k = 0; k < 9; k++) {
        int y = top + k / 3, x = left + k % 3;
        bool is_inside = 0 <= y && y < w.height && 0 <= x && x < w.width;
        tile.chunks[k] = is_inside ? __ldg(map + (y * w.width + x) * w.chunks) : make_uint4(0, 0, 0, 0);
    }
    tile = tile.transposed<9>();
#pragma unroll
    for (int k = 0; k < 9; k++) staged[threadIdx.x * 9 + k] = tile.chunks[k];
    __syncthreads();
#pragma unroll
    for (int k = 0; k < 9; k++)
        if (int at = blockIdx.x * 128 * 9 + k * 128 + threadIdx.x; at < w.count * 9)
            w.to[at] = staged[k * 128 + threadIdx.x];
}
