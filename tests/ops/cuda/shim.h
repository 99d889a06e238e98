// Just enough of CUDA to run the kernels' own source on the host.
//
// Add only what sm_50 has. Then a kernel that needs a newer GPU fails to build here, which CUDA 13's NVRTC cannot show.
//
// A block's threads are coroutines. Between two barriers they run one after another, in an order that is shuffled
// each time, so a missing barrier changes the results. Blocks are shuffled too.
//
// It does without C++'s containers and <random>, which would take most of the time to compile.
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <utility>

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __syncthreads() void(shim::barrier(__LINE__, false))
#define __syncthreads_or(vote) shim::barrier(__LINE__, vote)

#ifdef __SANITIZE_ADDRESS__
#define __shared__ static  // each gets its guard zones
#else
#define __shared__ static __attribute__((section("shared")))  // together, so that each block can start with rubbish
#endif
extern "C" char __start_shared[] __attribute__((weak, visibility("hidden")));
extern "C" char __stop_shared[] __attribute__((weak, visibility("hidden")));

static struct {
    unsigned x;
} threadIdx, blockIdx;

inline int min(int a, int b) { return a < b ? a : b; }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __ffsll(unsigned long long bits) { return __builtin_ffsll(bits); }
inline unsigned __float_as_uint(float number) { return __builtin_bit_cast(unsigned, number); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
template <class T> T atomicOr(T* at, T value) { return std::exchange(*at, *at | value); }
template <class T> T atomicMax(T* at, T value) { return std::exchange(*at, *at < value ? value : *at); }

namespace {
namespace shim {

constexpr int STACK = 1 << 15, FINISHED = -1;

using Context = void* [5];  // as __builtin_setjmp wants it

struct Thread {
    Context context;
    int waiting_at;  // the barrier's line
    alignas(64) char stack[STACK];
};

Thread threads[THREADS];
Context scheduler;
void (*body)();
unsigned long long random_state;
bool votes, outcome, are_between_blocks;

// Not swapcontext, which makes a system call each time. AddressSanitizer would take the jump for a stack's end.
#define SWITCHES __attribute__((noinline, no_sanitize("address", "undefined")))
SWITCHES void jump(Context to) { __builtin_longjmp(to, 1); }
SWITCHES void switch_context(Context from, Context to) {
    if (!__builtin_setjmp(from)) jump(to);
}
SWITCHES void enter(const ucontext_t* start) {
    if (!__builtin_setjmp(scheduler)) setcontext(start);
}

int barrier(int line, bool vote) {
    votes |= vote;
    threads[threadIdx.x].waiting_at = line;
    switch_context(threads[threadIdx.x].context, scheduler);
    return outcome;
}

// A thread goes on to the next block, or launch, when it has finished one. That saves starting it again.
void run_thread() {
    for (;;) barrier(FINISHED, false), body();
}

void start_threads() {
    ucontext_t start;
    for (threadIdx.x = 0; threadIdx.x < THREADS; ++threadIdx.x) {
        getcontext(&start);
        start.uc_stack = {threads[threadIdx.x].stack, 0, STACK};
        makecontext(&start, run_thread, 0);
        enter(&start);
    }
}

// Knuth's linear congruential generator, of which the upper half is the good one.
unsigned random_below(unsigned end) {
    random_state = random_state * 6364136223846793005 + 1442695040888963407;
    return (random_state >> 32) * end >> 32;
}

// Fills `order` with 0..count-1, shuffled.
void shuffle(unsigned* order, unsigned count) {
    for (unsigned i = 0; i < count; ++i) {
        order[i] = i;
        std::swap(order[i], order[random_below(i + 1)]);
    }
}

// Returns whether all threads always met at the same barrier.
bool run_block() {
    if (__start_shared) memset(__start_shared, 0xA5, __stop_shared - __start_shared);
    do {
        outcome = std::exchange(votes, false);
        unsigned order[THREADS];
        shuffle(order, THREADS);
        for (unsigned thread : order) threadIdx.x = thread, switch_context(scheduler, threads[thread].context);
        for (int i = 1; i < THREADS; ++i)
            if (threads[i].waiting_at != threads[0].waiting_at) return false;
    } while (threads[0].waiting_at != FINISHED);
    return true;
}

struct Launch {
    long long first_block, blocks, threads, seed, count;
    void** arguments;
    const long long* sizes;
};

// Returns whether the threads of all blocks always met at the same barrier.
bool run_blocks(const Launch& launch) {
    if (!are_between_blocks) start_threads();
    random_state = launch.seed;
    const unsigned count = launch.blocks - launch.first_block;
    unsigned* order = static_cast<unsigned*>(malloc(count * sizeof(unsigned)));
    shuffle(order, count);
    are_between_blocks = true;
    for (unsigned i = 0; i < count && are_between_blocks; ++i) {
        blockIdx.x = launch.first_block + order[i];
        are_between_blocks = run_block();
    }
    free(order);
    return are_between_blocks;
}

// Reads the arguments as the driver does: by the types that the kernel was compiled with.
template <class... Parameters, size_t... I>
const char* run(void (*kernel)(Parameters...), const Launch& launch, std::index_sequence<I...>) {
    if (launch.blocks < 1 || launch.blocks > 0x7FFFFFFF) return "the number of blocks is out of range";
    if (launch.threads != THREADS || THREADS > 1024 || THREADS % 32) return "the number of threads is out of range";
    if ((sizeof(Parameters) + ...) > 4096) return "the arguments are too large";
    if (__stop_shared - __start_shared > 48 << 10) return "there is too much shared memory";
    if (launch.count != sizeof...(I)) return "the number of arguments is wrong";
    if (((launch.sizes[I] != sizeof(Parameters)) || ...)) return "an argument has the wrong size";
    static void (*current)(Parameters...);
    static void** arguments;
    current = kernel, arguments = launch.arguments;
    body = [] { current(*static_cast<Parameters*>(arguments[I])...); };
    return run_blocks(launch) ? nullptr : "the threads of a block do not meet at one barrier";
}

template <class... Parameters> const char* run(void (*kernel)(Parameters...), const Launch& launch) {
    return run(kernel, launch, std::index_sequence_for<Parameters...>());
}

}  // namespace shim
}  // namespace

#define EXPORT(kernel) \
    extern "C" const char* run_##kernel(const void* launch) { return shim::run(kernel, *static_cast<const shim::Launch*>(launch)); }
