// What all kernels share. They include no CUDA header, so NVRTC alone compiles them.
#pragma once

// It only spares a copy of a parameter, and does not compile before sm_70. The host's build goes this way too.
#if __CUDA_ARCH__ < 700
#undef __grid_constant__
#define __grid_constant__
#endif

using Index = long long;  // for anything that counts a tensor's elements

struct alignas(16) Box {
    float x0, y0, x1, y1;
};

__device__ inline Index thread_index() { return Index(blockIdx.x) * THREADS + threadIdx.x; }

__device__ inline float area(Box box) { return (box.x1 - box.x0) * (box.y1 - box.y0); }

__device__ inline float overlap(Box a, Box b) {
    const float width = fminf(a.x1, b.x1) - fmaxf(a.x0, b.x0), height = fminf(a.y1, b.y1) - fmaxf(a.y0, b.y0);
    return fmaxf(width, 0.f) * fmaxf(height, 0.f);
}

// Never negative, and never NaN. Most pairs do not touch, and skip the division.
__device__ inline float iou(Box a, Box b) {
    const float shared = overlap(a, b);
    return shared > 0 ? fmaxf(shared / (area(a) + area(b) - shared), 0.f) : 0.f;
}
