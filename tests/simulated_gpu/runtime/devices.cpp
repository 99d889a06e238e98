// The GPUs, their contexts, and the log from which gpu.py makes its report.
#include <sys/prctl.h>

#include <string>

#include "common.h"

static bool has_context[MOST_GPUS];

static int gpu_count() { return atoi(setting("GPUS")); }

void log_number(const char* kind, long value) {
    char text[32];
    snprintf(text, sizeof text, "%ld", value);
    sim_log(kind, text);
}

// gloo stands in for NCCL here. If its own thread is the last to hold an operation, torch goes back to GPU 0 there.
static bool is_gloos_thread() {
    char name[16] = "";
    prctl(PR_GET_NAME, name);
    return std::string(name) == "pt_gloo_runloop";
}

void make_context() {
    if (has_context[current_gpu] || is_gloos_thread()) return;
    has_context[current_gpu] = true;
    log_number("context", current_gpu);
    hold(current_gpu, atol(setting("CONTEXT_MIB")) * MIB);
}

extern "C" {

// Each line is written at once, so a process that crashes or is killed has told everything too.
void sim_log(const char* kind, const char* value) {
    static const int file = open(setting("LOG"), O_WRONLY | O_APPEND | O_CLOEXEC);
    dprintf(file, "%d %s %s\n", getpid(), kind, value);
}

// This library also takes the place of the driver, of which torch and NVRTC call only these.
int cuInit(unsigned) {
    return cudaErrorNoDevice;  // or NVRTC would look for a real driver's cache
}

int cuDevicePrimaryCtxGetState(int gpu, unsigned* flags, int* is_active) {
    *flags = 0;
    *is_active = has_context[gpu];
    return cudaSuccess;
}

int cuCtxGetCurrent(long* context) {
    *context = 1;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
    const cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

cudaError_t cudaGetDeviceCount(int* count) {
    ENTER();
    *count = gpu_count();
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int* gpu) {
    ENTER();
    *gpu = current_gpu;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int gpu) {
    ENTER();
    if (gpu < 0 || gpu >= gpu_count()) return fail(cudaErrorInvalidDevice);
    current_gpu = gpu;
    make_context();  // as it does since CUDA 12
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
    const int sm = setting_of(gpu, "SM");
    *properties = {};
    if (*setting("NAME")) {
        snprintf(properties->name, sizeof properties->name, "%s", setting("NAME"));
    } else {
        snprintf(properties->name, sizeof properties->name, "Simulated sm_%d", sm);
    }
    properties->major = sm / 10;
    properties->minor = sm % 10;
    properties->totalGlobalMem = setting_of(gpu, "MIB") * MIB;
    properties->multiProcessorCount = 40;
    properties->warpSize = 32;
    properties->maxThreadsPerBlock = 1024;
    properties->maxThreadsPerMultiProcessor = 1024;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
    *value = 0;
    return cudaSuccess;
}

// An op that has got past the Python device must fail, and not just leave its output unwritten.
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
    sim_log("fault", "not simulated: a library has launched a kernel of its own");
    return fail(cudaErrorNotSupported);
}

// What `kernel<<<...>>>` calls first. After an error, it launches nothing.
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
    return cudaLaunchKernel(nullptr, grid, block, nullptr, shared_bytes, stream);
}
}
