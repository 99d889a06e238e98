// RoIAlign of each RoI's mask, read straight from the packed box-local bitmaps.
#include "bilinear.cuh"
#include "boxes.cuh"

// Sizes come from a tensor here, so these bound the work whatever it holds. No real image comes near them.
constexpr int MAX_SIDE = 1 << 24, MAX_SAMPLES = 1024;

struct Window {
    Index start, x0, y0, width, height;
};

// The mask at a pixel of the image: empty outside its window, and outside the buffer if the window is wrong.
// Unsigned numbers wrap instead of overflowing, and one comparison covers both ends.
__device__ inline float mask_at(const unsigned char* pixels, Index count, Window window, int y, int x) {
    using Unsigned = unsigned long long;
    const Unsigned row = Unsigned(y) - window.y0, column = Unsigned(x) - window.x0;
    const Unsigned index = window.start + row * window.width + column;
    return row < Unsigned(window.height) && column < Unsigned(window.width) && index < Unsigned(count) ? pixels[index] : 0;
}

__device__ inline Axis image_axis(float low, float high, Index size, int bins, Grid grid) {
    const int side = size < 1 ? 1 : size > MAX_SIDE ? MAX_SIDE : int(size);
    return Axis::of(low, high, side, bins, grid, min(side + SPARE_SAMPLES, MAX_SAMPLES));
}

// A thread for each bin of each RoI.
extern "C" __global__ void __launch_bounds__(THREADS) crop_masks(
    const unsigned char* pixels, Index count, const Window* windows, const Index* sizes, const Box* boxes,
    Index rois, Grid grid, float* cover) {
    const Index roi = thread_index() / (grid.height * grid.width);
    if (roi >= rois) return;
    const int bin = int(thread_index() - roi * (grid.height * grid.width));
    const Box box = boxes[roi];
    const Window window = windows[roi];
    const Axis down = image_axis(box.y0, box.y1, sizes[2 * roi], grid.height, grid);
    const Axis across = image_axis(box.x0, box.x1, sizes[2 * roi + 1], grid.width, grid);

    float sum = 0;
    for (int sample_y = 0; sample_y < down.samples; ++sample_y) {
        const Tap y = down.tap(bin / grid.width, sample_y);
        if (!y.counts()) continue;
        for (int sample_x = 0; sample_x < across.samples; ++sample_x) {
            const Tap x = across.tap(bin % grid.width, sample_x);
            const auto along = [&](int row) {
                return x.low_weight * mask_at(pixels, count, window, row, x.low) +
                       x.high_weight * mask_at(pixels, count, window, row, x.high);
            };
            sum += y.low_weight * along(y.low) + y.high_weight * along(y.high);
        }
    }
    cover[thread_index()] = sum * share(down, across);
}
