// Streams and events. All work is done at once, so they only keep track of what a real GPU would have ordered.
#include "common.h"

// A GPU lags behind: an event is over only once it has been waited for, or asked about so many times.
constexpr int QUERIES_UNTIL_OVER = 50;

struct Event {
    Clock clock;
    long capture = 0;
    int queries_left = 0;
};

// Never destroyed, as torch uses streams while the process exits.
static auto& streams = *new std::map<long, Stream>;
static auto& host_clock = *new Clock;

static void merge(Clock& into, const Clock& from) {
    for (const auto [stream, tick] : from) {
        into[stream] = std::max(into[stream], tick);
    }
}

static bool is_default_stream(long id) { return id < MOST_GPUS; }

static Event& event_at(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

// Aligned like the pointers that torch takes them for, and above the ids of the default streams.
long new_handle() {
    static long last = 1024;
    last += 16;
    return last;
}

// The id of a GPU's default stream is that GPU's index.
long id_of(cudaStream_t stream) { return is_default_stream(long(stream)) ? current_gpu : long(stream); }

Stream& stream_at(long id) {
    Stream& stream = streams[id];
    if (is_default_stream(id)) stream.gpu = id;
    merge(stream.clock, host_clock);  // what is queued from now on comes after all that the host has waited for
    return stream;
}

void leave_capture(long capture) {
    for (auto& [id, stream] : streams) {
        if (stream.capture == capture) stream.capture = 0;
    }
}

void wait_for_gpu(int gpu) {
    for (const auto& [id, stream] : streams) {
        if (stream.gpu == gpu) merge(host_clock, stream.clock);
    }
}

extern "C" {

// Counts a new piece of work on a stream, and returns its number.
long sim_tick(long stream) {
    Guard guard(runtime_lock);
    return ++stream_at(stream).clock[stream];
}

// Whether what `stream` gets from now on runs after the piece `tick` of `other`.
long sim_is_after(long stream, long other, long tick) {
    Guard guard(runtime_lock);
    return stream_at(stream).clock[other] >= tick;
}

long sim_synchronize(long id) {
    Guard guard(runtime_lock);
    const Stream& stream = stream_at(id);
    if (stream.capture) return spoil_capture(stream.capture);
    merge(host_clock, stream.clock);
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
    ENTER();
    for (const auto& [id, stream] : streams) {
        if (stream.capture && stream.gpu == current_gpu) return spoil_capture(stream.capture);
    }
    make_context();
    wait_for_gpu(current_gpu);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    ENTER();
    *least = 0;
    *greatest = -3;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
    ENTER();
    make_context();
    const long id = new_handle();
    streams[id].gpu = current_gpu;
    *stream = cudaStream_t(id);
    return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
    *priority = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    ENTER();
    return cudaError_t(sim_synchronize(id_of(stream)));
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return cudaStreamSynchronize(stream); }

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
    ENTER();
    Stream& stream = stream_at(id_of(handle));
    if (const long capture = event_at(event).capture) {
        // Waiting for captured work draws a stream into the capture, which the default stream cannot join.
        if (is_default_stream(id_of(handle))) return spoil_capture(capture);
        stream.capture = capture;
    }
    merge(stream.clock, event_at(event).clock);
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
    ENTER();
    make_context();
    *event = reinterpret_cast<cudaEvent_t>(new Event);
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    ENTER();
    delete &event_at(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
    ENTER();
    const Stream& stream = stream_at(id_of(handle));
    event_at(event) = {stream.clock, stream.capture, QUERIES_UNTIL_OVER};
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    ENTER();
    if (capture_forbids_unsafe_calls()) return spoil_own_capture();
    merge(host_clock, event_at(event).clock);
    event_at(event).queries_left = 0;
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    ENTER();
    if (capture_forbids_unsafe_calls()) return spoil_own_capture();
    if (event_at(event).queries_left == 0) return cudaEventSynchronize(event);
    --event_at(event).queries_left;
    return fail(cudaErrorNotReady);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
    *milliseconds = 1;
    return cudaSuccess;
}
}
