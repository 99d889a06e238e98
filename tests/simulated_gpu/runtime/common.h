// A CUDA runtime for LD_PRELOAD, whose GPUs are host memory.
//
// torch's real allocator, streams, events, pinning and graph pools run on top of it. It launches nothing: the Python in
// ../device computes every op on the CPU, and talks to it through the functions named `sim_*`.
#pragma once

#include <cuda_runtime_api.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

constexpr int MOST_GPUS = 16;
constexpr long MIB = 1 << 20;

inline thread_local int current_gpu = 0;
inline thread_local cudaError_t last_error = cudaSuccess;
inline std::recursive_mutex runtime_lock;
using Guard = std::lock_guard<std::recursive_mutex>;

// The variables that gpu.py sets.
inline const char* setting(const char* name) {
    char variable[64];
    snprintf(variable, sizeof variable, "SIMULATED_GPU_%s", name);
    const char* value = getenv(variable);
    return value ? value : "";
}

// One GPU's entry in a setting such as "75,86".
inline long setting_of(int gpu, const char* name) {
    const char* entry = setting(name);
    for (int skipped = 0; skipped < gpu; ++skipped) {
        entry = strchr(entry, ',') + 1;
    }
    return atol(entry);
}

inline cudaError_t fail(cudaError_t error) {
    last_error = error;
    return error;
}

[[noreturn]] inline void give_up(const char* why) {
    fprintf(stderr, "simulated GPU: %s\n", why);
    abort();
}

inline bool is_forked_child() {
    static const pid_t first_user = getpid();
    return getpid() != first_user;
}

// Starts each function that needs the driver, which a process cannot use if its parent did before the fork.
#define ENTER()                                                                  \
    if (is_forked_child()) {                                                     \
        fprintf(stderr, "simulated GPU: %s in a forked child\n", __func__);      \
        return fail(cudaErrorInitializationError);                               \
    }                                                                            \
    Guard guard(runtime_lock)

// A vector clock: for each stream, the last piece of its work that is known to be over.
using Clock = std::map<long, long>;

struct Stream {
    int gpu = 0;
    Clock clock;
    long capture = 0;  // the graph that it is recording
};

// devices.cpp
extern "C" void sim_log(const char* kind, const char* value);
void log_number(const char* kind, long value);
void make_context();

// ledger.cpp
void hold(int gpu, long bytes);
long free_bytes(int gpu);

// streams.cpp
long new_handle();
long id_of(cudaStream_t stream);
Stream& stream_at(long id);
void leave_capture(long capture);
void wait_for_gpu(int gpu);

// graphs.cpp
bool capture_forbids_unsafe_calls();
cudaError_t spoil_capture(long capture);
cudaError_t spoil_own_capture();
