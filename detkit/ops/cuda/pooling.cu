// Multi-level RoIAlign over a pyramid's table of pixels, [rows, packs], for all levels and images in one launch.
#include "bilinear.cuh"
#include "boxes.cuh"
#include "scalars.cuh"

constexpr int BLOCKS_AT_ONCE = 3;  // on a multiprocessor; left to itself, the compiler spills registers to fit more

struct Level {
    Index start;  // the pixel (image, y, x) is row start + (image * height + y) * width + x
    int height, width;
    float scale;
};

struct Levels {
    Level at[MAX_LEVELS];
    int count, images;
};

struct Roi {
    Axis y, x;

    __device__ static Roi of(Box box, Level level, Grid grid) {
        const float scale = level.scale;
        return {Axis::of(box.y0 * scale, box.y1 * scale, level.height, grid.height, grid, level.height + SPARE_SAMPLES),
                Axis::of(box.x0 * scale, box.x1 * scale, level.width, grid.width, grid, level.width + SPARE_SAMPLES)};
    }
};

__device__ inline Pack pool_bin(const Pack* __restrict__ map, Index packs, Roi roi, int bin_y, int bin_x) {
    Sum sum;
    for (int sample_y = 0; sample_y < roi.y.samples; ++sample_y) {
        const Tap y = roi.y.tap(bin_y, sample_y);
        if (!y.counts()) continue;
        const Pack* upper = map + Index(y.low) * roi.x.size * packs;
        const Pack* lower = map + Index(y.high) * roi.x.size * packs;
        for (int sample_x = 0; sample_x < roi.x.samples; ++sample_x) {
            const Tap x = roi.x.tap(bin_x, sample_x);
            if (!x.counts()) continue;
            sum.add(y.low_weight * x.low_weight, upper[x.low * packs]);
            sum.add(y.low_weight * x.high_weight, upper[x.high * packs]);
            sum.add(y.high_weight * x.low_weight, lower[x.low * packs]);
            sum.add(y.high_weight * x.high_weight, lower[x.high * packs]);
        }
    }
    return sum.times(share(roi.y, roi.x));
}

// A thread for each pack of each bin, so a warp reads and writes neighbouring channels.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_AT_ONCE) pool_forward(
    const Pack* __restrict__ pixels, const Box* boxes, const Index* image, const Index* level,
    const __grid_constant__ Levels levels, Grid grid, Index rois, int packs, Pack* pooled) {
    const Index bin = thread_index() / packs, roi = bin / (grid.height * grid.width);
    if (roi >= rois) return;
    const int pack = int(thread_index() - bin * packs), place = int(bin - roi * (grid.height * grid.width));
    Pack result = Sum().times(0);
    if (image[roi] >= 0 && image[roi] < levels.images && level[roi] >= 0 && level[roi] < levels.count) {
        const Level own = levels.at[level[roi]];
        const Pack* map = pixels + (own.start + image[roi] * own.height * own.width) * packs + pack;
        result = pool_bin(map, packs, Roi::of(boxes[roi], own, grid), place / grid.width, place % grid.width);
    }
    pooled[thread_index()] = result;
}

// The backward pass gathers instead of scattering: each pixel sums what the bins over it took from it, in a fixed
// order. So it is always deterministic, and needs no atomics, no zeroing and no float32 copy of the pyramid.

struct Span {
    int first, end;
};

// The bins that may have a sample within a pixel of the pixels from `first` to `last`.
__device__ inline Span bins_near(Axis axis, int bins, int first, int last) {
    const float reach = 1.01f;  // a little more, against rounding
    const float end = axis.start + bins * axis.step;
    if (!(fminf(axis.start, end) <= last + reach && fmaxf(axis.start, end) >= first - reach)) return {0, 0};
    if (!(axis.step > 1e-6f)) return {0, bins};  // a box without a size, or turned over
    const float low = floorf((first - reach - axis.start) / axis.step);
    const float high = floorf((last + reach - axis.start) / axis.step) + 1;
    return {int(fminf(fmaxf(low, 0.f), bins)), int(fminf(fmaxf(high, 0.f), bins))};
}

// The weight that all the samples of a bin give to a pixel.
__device__ inline float weight_on(Axis axis, int bin, int pixel) {
    float weight = 0;
    for (int sample = 0; sample < axis.samples; ++sample) {
        const Tap tap = axis.tap(bin, sample);
        weight += (tap.low == pixel ? tap.low_weight : 0) + (tap.high == pixel ? tap.high_weight : 0);
    }
    return weight;
}

// Adds what the pixel (y, x) gets from one RoI, whose gradient starts at `bins`.
__device__ inline void gather(Sum& sum, const Pack* __restrict__ bins, Index packs, Roi roi, Grid grid, int y, int x) {
    const Span rows = bins_near(roi.y, grid.height, y, y), columns = bins_near(roi.x, grid.width, x, x);
    for (int column = columns.first; column < columns.end; ++column) {
        const float across = weight_on(roi.x, column, x) * share(roi.y, roi.x);
        if (across == 0) continue;
        for (int row = rows.first; row < rows.end; ++row) {
            const float down = weight_on(roi.y, row, y);
            if (down != 0) sum.add(down * across, bins[(row * grid.width + column) * packs]);
        }
    }
}

constexpr int LANES = THREADS / STRIP;

__device__ inline int strips_across(Level level) { return (level.width + STRIP - 1) / STRIP; }

// A block for each LANES packs of each strip of STRIP pixels in a row. `order` lists the RoIs map by map, and those
// of map `image * levels.count + level` start at its entry in `starts`.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_AT_ONCE) pool_backward(
    const Pack* __restrict__ gradient, const Box* boxes, const Index* order, const Index* starts,
    const __grid_constant__ Levels levels, Grid grid, int packs, Pack* for_pixels) {
    __shared__ Roi rois[THREADS];
    __shared__ unsigned touching[THREADS / 32];

    const unsigned lots = (packs + LANES - 1) / LANES;
    const int pack = blockIdx.x % lots * LANES + threadIdx.x % LANES;
    int strip = blockIdx.x / lots, level = 0;
    for (; level < levels.count - 1; ++level) {
        const int strips = levels.images * levels.at[level].height * strips_across(levels.at[level]);
        if (strip < strips) break;
        strip -= strips;
    }
    const Level own = levels.at[level];
    const int row = strip / strips_across(own), left = strip % strips_across(own) * STRIP;
    const int y = row % own.height, x = left + threadIdx.x / LANES;
    const bool exists = x < own.width && pack < packs;
    const Index map = Index(row / own.height) * levels.count + level, end = starts[map + 1];

    Sum sum;
    for (Index first = starts[map]; first < end; first += THREADS) {
        // Each thread tests one RoI against the strip; then all go through the few that touch it.
        if (threadIdx.x < THREADS / 32) touching[threadIdx.x] = 0;
        __syncthreads();
        if (first + threadIdx.x < end) {
            const Roi roi = rois[threadIdx.x] = Roi::of(boxes[order[first + threadIdx.x]], own, grid);
            if (bins_near(roi.y, grid.height, y, y).end && bins_near(roi.x, grid.width, left, left + STRIP - 1).end)
                atomicOr(&touching[threadIdx.x / 32], 1u << threadIdx.x % 32);
        }
        __syncthreads();
        for (int word = 0; exists && word < THREADS / 32; ++word) {
            for (unsigned bits = touching[word]; bits; bits &= bits - 1) {
                const int slot = word * 32 + __ffs(bits) - 1;
                const Pack* bins = gradient + order[first + slot] * grid.height * grid.width * packs + pack;
                gather(sum, bins, packs, rois[slot], grid, y, x);
            }
        }
        __syncthreads();
    }
    if (exists) for_pixels[(own.start + Index(row) * own.width + x) * packs + pack] = sum.times(1);
}
