// Matching candidates to objects, with a thread for each candidate of each image. No IoU is ever stored.
#include "boxes.cuh"

struct Place {
    Index image, candidate;  // the candidate may be past the last one

    // A block never spans two images.
    __device__ static Place of_thread(Index candidates) {
        const unsigned blocks = unsigned((candidates + THREADS - 1) / THREADS);
        return {blockIdx.x / blocks, Index(blockIdx.x % blocks) * THREADS + threadIdx.x};
    }
};

// Each object's highest IoU with any candidate, into `best`, which starts as zeros. `stride` is the distance
// between the images' candidates: 0 where they share them.
extern "C" __global__ void __launch_bounds__(THREADS) best_ious(
    const Box* candidates, Index count, Index stride, const Box* boxes, const bool* valid, Index objects, float* best) {
    __shared__ unsigned in_block[THREADS];  // floats that are not negative order as their bits do

    const Place place = Place::of_thread(count);
    const Box candidate = place.candidate < count ? candidates[place.image * stride + place.candidate] : Box{};
    const Index end = (place.image + 1) * objects;
    for (Index first = place.image * objects; first < end; first += THREADS) {
        in_block[threadIdx.x] = 0;
        __syncthreads();
        for (int i = 0; i < THREADS && first + i < end; ++i) {
            const float value = valid[first + i] ? iou(boxes[first + i], candidate) : 0;
            if (value > 0) atomicMax(&in_block[i], __float_as_uint(value));
        }
        __syncthreads();
        if (const unsigned bits = in_block[threadIdx.x])
            atomicMax(reinterpret_cast<unsigned*>(best) + first + threadIdx.x, bits);
    }
}

// The rules are those of ops/matching.py. With `best` all zeros, there are no low-quality matches.
extern "C" __global__ void __launch_bounds__(THREADS) match(
    const Box* candidates, Index count, Index stride, const Box* boxes, const bool* valid, const bool* crowd,
    const float* best, Index objects, float positive_iou, float negative_iou, Index* matched, char* state) {
    const Place place = Place::of_thread(count);
    if (place.candidate >= count) return;
    const Box candidate = candidates[place.image * stride + place.candidate];

    float highest = 0;
    Index own = 0;
    bool promoted = false, in_crowd = false;
    for (Index object = 0; object < objects; ++object) {
        const Index row = place.image * objects + object;
        const Box box = boxes[row];
        const bool is_number = area(box) == area(box);
        in_crowd |= crowd[row] && is_number && overlap(box, candidate) > float(CROWD_COVER) * area(candidate);
        const float value = valid[row] ? iou(box, candidate) : 0;
        promoted |= value > 0 && value == best[row];
        if (value > highest) highest = value, own = object;
    }
    const bool positive = promoted || highest >= positive_iou, ignored = in_crowd || highest >= negative_iou;
    matched[place.image * count + place.candidate] = own;
    state[place.image * count + place.candidate] = positive ? POSITIVE : ignored ? IGNORED : NEGATIVE;
}
