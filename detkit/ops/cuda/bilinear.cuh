// Where RoIAlign samples: the same arithmetic as ops/bilinear.py, one axis at a time.
#pragma once

struct Grid {
    int height, width, sampling_ratio, aligned;
};

// A sample between two pixels, both inside the map. A sample outside it, or at NaN, has no weight.
struct Tap {
    int low, high;
    float low_weight, high_weight;

    __device__ bool counts() const { return low_weight + high_weight > 0; }
};

struct Axis {
    float start, step;  // of the bins, in pixels from the centre of the first one
    int size, samples;  // pixels in the map, and samples in a bin

    // `most` bounds the adaptive number of samples, whatever the box.
    __device__ static Axis of(float low, float high, int size, int bins, Grid grid, int most) {
        if (grid.aligned) low -= 0.5f, high -= 0.5f;
        const float length = high - low;
        const float step = (!grid.aligned && length < 1 ? 1 : length) / bins;
        const int adaptive = int(fminf(fmaxf(ceilf(step), 0.f), float(most)));  // fmaxf drops a NaN
        return {low, step, size, grid.sampling_ratio > 0 ? grid.sampling_ratio : adaptive};
    }

    __device__ Tap tap(int bin, int sample) const {
        const float position = start + bin * step + (sample + 0.5f) * step / samples;
        if (!(position >= -1 && position <= size)) return {0, 0, 0.f, 0.f};
        const float inside = fmaxf(position, 0.f);
        const int low = int(inside);
        if (low >= size - 1) return {size - 1, size - 1, 1.f, 0.f};
        return {low, low + 1, 1 - (inside - low), inside - low};
    }
};

// What turns a bin's sum into its mean.
__device__ inline float share(Axis y, Axis x) { return 1 / fmaxf(float(y.samples) * x.samples, 1.f); }
