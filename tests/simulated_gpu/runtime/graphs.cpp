// Captures and graphs. A graph is only a number here: the Python device has the tape of its work.
#include "common.h"

struct Graph {
    int handles = 1;  // the graph's own, and one for each executable copy
    bool is_spoilt = false;
};

// Never destroyed, as torch destroys graphs while the process exits.
static auto& graphs = *new std::map<long, Graph>;
static thread_local long own_capture = 0;
static thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

// These take the GIL, so they must be called without the runtime's lock.
static void (*on_capture_end)(long graph);
static long (*on_replay)(long graph, long stream);

bool capture_forbids_unsafe_calls() { return own_capture && capture_mode != cudaStreamCaptureModeRelaxed; }

// A forbidden call fails, and so does the capture, even if the caller carries on.
cudaError_t spoil_capture(long capture) {
    graphs[capture].is_spoilt = true;
    return fail(cudaErrorStreamCaptureUnsupported);
}

cudaError_t spoil_own_capture() { return spoil_capture(own_capture); }

static cudaError_t release(long graph) {
    ENTER();
    --graphs[graph].handles;
    if (graphs[graph].handles == 0) graphs.erase(graph);
    return cudaSuccess;
}

extern "C" {

void sim_set_callbacks(decltype(on_capture_end) capture_end, decltype(on_replay) replay) {
    on_capture_end = capture_end;
    on_replay = replay;
}

long sim_capture_of(long stream) {
    Guard guard(runtime_lock);
    return stream_at(stream).capture;
}

long sim_thread_is_capturing() { return own_capture != 0; }

long sim_graph_exists(long graph) {
    Guard guard(runtime_lock);
    return graphs.count(graph);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
    std::swap(*mode, capture_mode);
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    ENTER();
    own_capture = new_handle();
    graphs[own_capture] = {};
    stream_at(id_of(stream)).capture = own_capture;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
    const long capture = sim_capture_of(id_of(stream));
    if (!capture) return fail(cudaErrorIllegalState);
    on_capture_end(capture);

    ENTER();
    own_capture = 0;
    leave_capture(capture);
    if (graphs[capture].is_spoilt) {
        release(capture);
        *graph = nullptr;
        return fail(cudaErrorStreamCaptureInvalidated);
    }
    log_number("graph", capture);
    *graph = cudaGraph_t(capture);
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
    ENTER();
    const long capture = stream_at(id_of(stream)).capture;
    *status = capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    if (id) *id = capture;
    if (graph) *graph = cudaGraph_t(capture);
    if (dependencies) *dependencies = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
    return cudaStreamGetCaptureInfo(stream, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
    *count = 1;  // or torch would warn of an empty graph
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
    ENTER();
    ++graphs[long(graph)].handles;
    *executable = cudaGraphExec_t(graph);
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    log_number("replay", long(graph));
    const bool has_worked = on_replay(long(graph), id_of(stream));
    return has_worked ? cudaSuccess : fail(cudaErrorLaunchFailure);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return release(long(graph)); }

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return release(long(graph)); }
}
