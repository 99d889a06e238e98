// Device memory and pinned memory. Neither costs the host anything until it is written to.
#include "common.h"

constexpr int PINNED = -1;
constexpr size_t TILE = 8 * MIB;

struct Block {
    size_t size;
    int gpu;  // or PINNED
};

// Never destroyed, as torch frees memory while the process exits.
static auto& blocks = *new std::map<char*, Block>;

// A file of bytes that are NaN in every floating-point type.
static int make_poison() {
    const int file = memfd_create("poison", MFD_CLOEXEC);
    if (ftruncate(file, TILE)) give_up("the host has no memory left");
    void* bytes = mmap(nullptr, TILE, PROT_WRITE, MAP_SHARED, file, 0);
    memset(bytes, 0xFF, TILE);
    munmap(bytes, TILE);
    return file;
}

// Copy-on-write views of the poison, so that reading new memory shows.
static void* allocate(size_t size, int gpu) {
    static const int poison = make_poison();
    constexpr int PRIVATE = MAP_PRIVATE | MAP_NORESERVE;
    char* start = static_cast<char*>(mmap(nullptr, size, PROT_NONE, PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (start == MAP_FAILED) give_up("the host has no addresses left");
    for (size_t done = 0; done < size; done += TILE) {
        mmap(start + done, std::min(TILE, size - done), PROT_READ | PROT_WRITE, PRIVATE | MAP_FIXED, poison, 0);
    }
    if (gpu != PINNED) madvise(start, size, MADV_DONTFORK);  // a loader's worker has no GPU
    blocks[start] = {size, gpu};
    return start;
}

extern "C" {

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    ENTER();
    make_context();
    *free = free_bytes(current_gpu);
    *total = setting_of(current_gpu, "MIB") * MIB;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void** start, size_t size) {
    ENTER();
    if (capture_forbids_unsafe_calls()) return spoil_own_capture();
    make_context();
    const bool fits = size <= size_t(free_bytes(current_gpu));
    if (!fits && !*setting("SPILLS")) return fail(cudaErrorMemoryAllocation);
    hold(current_gpu, size);
    *start = allocate(size, current_gpu);
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** start, size_t size, unsigned) {
    ENTER();
    if (capture_forbids_unsafe_calls()) return spoil_own_capture();
    make_context();
    *start = allocate(size, PINNED);
    return cudaSuccess;
}

cudaError_t cudaFree(void* start) {
    ENTER();
    if (capture_forbids_unsafe_calls()) return spoil_own_capture();
    if (!start) return cudaSuccess;
    const Block block = blocks.at(static_cast<char*>(start));
    blocks.erase(static_cast<char*>(start));
    if (block.gpu != PINNED) {
        hold(block.gpu, -long(block.size));
        wait_for_gpu(block.gpu);
    }
    // The addresses stay taken, so a graph that still uses them crashes.
    mmap(start, block.size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void* start) { return cudaFree(start); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
    ENTER();
    *attributes = {};
    char* address = static_cast<char*>(const_cast<void*>(pointer));
    const auto next = blocks.upper_bound(address);
    if (next == blocks.begin()) return cudaSuccess;
    const auto [start, block] = *std::prev(next);
    if (address < start + block.size) {
        attributes->type = block.gpu == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
        attributes->device = block.gpu;
    }
    return cudaSuccess;
}

// Tensors are copied by the Python device. torch calls these to resize or to copy a whole storage.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t) {
    ENTER();
    memcpy(to, from, size);
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
    if (capture_forbids_unsafe_calls()) return spoil_own_capture();
    return cudaMemcpyAsync(to, from, size, kind, nullptr);
}
}
