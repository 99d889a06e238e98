// The feature types, and PACK neighbouring channels of type SCALAR as one aligned load or store.
#pragma once

struct Float32 {
    float value;

    __device__ float get() const { return value; }
    __device__ void set(float number) { value = number; }
};

struct Float16 {
    unsigned short bits;

#ifdef __CUDA_ARCH__
    __device__ float get() const {
        float number;
        asm("cvt.f32.f16 %0, %1;" : "=f"(number) : "h"(bits));
        return number;
    }
    __device__ void set(float number) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(number)); }
#else
    float get() const { return __builtin_bit_cast(_Float16, bits); }
    void set(float number) { bits = __builtin_bit_cast(unsigned short, _Float16(number)); }
#endif
};

// The upper half of a float32.
struct BFloat16 {
    unsigned short bits;

    __device__ float get() const { return __uint_as_float(unsigned(bits) << 16); }
    __device__ void set(float number) {
        const unsigned whole = __float_as_uint(number);
        bits = number != number ? 0x7FC0 : (whole + 0x7FFF + (whole >> 16 & 1)) >> 16;  // to the nearest, ties to even
    }
};

struct alignas(sizeof(SCALAR) * PACK) Pack {
    SCALAR channels[PACK];
};

// A weighted sum of packs, always in float32.
struct Sum {
    float channels[PACK] = {};

    __device__ void add(float weight, Pack pack) {
#pragma unroll
        for (int i = 0; i < PACK; ++i) channels[i] = fmaf(weight, pack.channels[i].get(), channels[i]);
    }

    __device__ Pack times(float factor) const {
        Pack pack;
#pragma unroll
        for (int i = 0; i < PACK; ++i) pack.channels[i].set(channels[i] * factor);
        return pack;
    }
};
