"""Replaces each of torch's CUDA kernels by the CPU's, on the same memory and by the GPU's rules."""

import warnings
from functools import cache, partial

import torch
from torch import Tensor

from tests.simulated_gpu.device import dry, randomness, rules, runtime, streams
from tests.simulated_gpu.device.stand_ins import function_for
from tests.simulated_gpu.device.tensors import CPU, map_tensors, map_values, on_host, spans_of, tensors_in

# These launch nothing, so torch's own code runs, and with it the real allocator.
NATIVE = {
    "_efficientzerotensor",
    "_fused_sdp_choice",
    "_reshape_alias",
    "as_strided",
    "empty",
    "empty_strided",
    "is_pinned",
    "is_set_to",
    "record_stream",
    "resize_",
    "set_",
    "unfold",
    "view",
    "view_as_complex",
    "view_as_real",
}
# These update the running statistics while training, which their schemas do not say.
BATCH_NORMS = {"cudnn_batch_norm", "native_batch_norm"}

libraries = []  # the kernels last only as long as these do


def install(_torch):
    # `copy_` has one kernel for all devices, which would call the runtime behind the dispatcher's back.
    _replace_kernels("aten", also=["aten::copy_"])
    runtime.library.sim_set_callbacks(streams.on_capture_end, streams.on_replay)

    # Of the fused attention kernels, only the memory-efficient one has a stand-in.
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.cuda._device_count_nvml = lambda: -1  # so that torch asks the runtime
    torch.cuda._sleep = lambda cycles: None  # races are found without it
    torch.distributed.is_nccl_available = lambda: False  # gloo takes a GPU's tensors too


def install_torchvision(_torchvision):
    """The portable NMS calls it on a GPU."""
    _replace_kernels("torchvision")


def _replace_kernels(namespace, also=()):
    library = torch.library.Library(namespace, "IMPL")
    libraries.append(library)
    with warnings.catch_warnings(action="ignore"):  # of overriding a kernel
        for qualified_name in {*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *also}:
            own_namespace, _, full_name = qualified_name.partition("::")
            name, _, overload = full_name.partition(".")
            if own_namespace == namespace and name not in NATIVE:
                library.impl(full_name, partial(_kernel, namespace, name, overload), "CUDA", allow_override=True)


def _kernel(namespace, name, overload, /, *args, **kwargs):
    return _simulated_op(namespace, name, overload)(args, kwargs)


@cache
def _simulated_op(namespace, name, overload):
    """Made on first use, as there are thousands."""
    overloads = getattr(getattr(torch.ops, namespace), name)
    return SimulatedOp(name, getattr(overloads, overload or "default"))


class SimulatedOp:
    def __init__(self, name, op):
        self.name = name
        self.op = op
        self.function = function_for(op, name)
        self.draws_numbers = randomness.draws_numbers(op, name)
        parameters = list(enumerate(op._schema.arguments))
        self.written = [(place, one.name) for place, one in parameters if one.alias_info and one.alias_info.is_write]
        takes_numbers = torch._C._should_allow_numbers_as_tensors(name)
        self.tensor_places = [place for place, one in parameters if str(one.type) == "Tensor" and not takes_numbers]

    def __call__(self, args, kwargs):
        tensors = tensors_in((args, kwargs))
        device = _device_of(tensors, kwargs)
        stream = streams.current_stream(device)
        rules.check_devices(self.op, self.name, args, tensors, device)
        rules.check_lists(self.op, self.name, args)
        waits = rules.makes_the_host_wait(self.name, args)
        if runtime.capture_of(stream):
            rules.check_capturable(self.name, args)
            if waits:
                streams.wait_for(stream, self.name)  # which fails

        # A copy between two GPUs is ordered with the current streams of both.
        others = {tensor.device for tensor in tensors if tensor.is_cuda} - {device}
        for other in others:
            torch.cuda.current_stream(device).wait_stream(torch.cuda.current_stream(other))
        results = self._run(self._with_numbers_as_tensors(args, tensors), kwargs, device, stream)
        for other in others:
            torch.cuda.current_stream(other).wait_stream(torch.cuda.current_stream(device))
        if waits:
            streams.wait_for(stream, self.name)
        return results

    def _with_numbers_as_tensors(self, args, tensors):
        """A Python kernel gets a plain number where the caller's was wrapped in a tensor, but cannot pass it on so."""
        args = list(args)
        for place in self.tensor_places:
            if place < len(args) and isinstance(args[place], int | float):
                dtype = torch.result_type(tensors[0], args[place])
                args[place] = torch.tensor(args[place], dtype=dtype, device=CPU)
        return args

    def _written_in(self, args, kwargs):
        written = [args[place] if place < len(args) else kwargs.get(name) for place, name in self.written]
        if self.name in BATCH_NORMS:
            running_mean, running_variance, is_training = args[3:6]
            written += [running_mean, running_variance] if is_training else []
        return tensors_in(written)

    def _run(self, args, kwargs, device, stream):
        """Compute the op on the host, put its results on the GPU, and give the stream the work."""
        host_args, host_kwargs = map_values(self._for_the_host, (args, kwargs))
        changed = self._written_in(args, kwargs)
        host_changed = self._written_in(host_args, host_kwargs)
        compute = partial(self.function, *host_args, **host_kwargs)
        if runtime.IS_DRY:
            compute = dry.cheap_version(self.name, args, compute, host_changed)
        if self.draws_numbers:
            generator = kwargs.get("generator") or torch.cuda.default_generators[device.index]
            compute = randomness.drawing_from(generator, compute)

        reads = spans_of(tensors_in((args, kwargs)))
        _before_writing(stream, changed)
        originals = {id(view): tensor for view, tensor in zip(host_changed, changed, strict=True)}
        targets = []  # for each resulting tensor, where it must be copied to, if anywhere

        def to_device(result):
            output = originals.get(id(result))
            if output is not None and output.shape == result.shape:
                targets.append(None)
                return output
            if output is None:
                output = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=device)
                changed.append(output)
            else:
                output.resize_(result.shape)
            _before_writing(stream, [output])
            targets.append(on_host(output))
            return output

        host_results = compute()
        results = map_tensors(to_device, host_results)
        _store(host_results, targets)
        replay = partial(_replay, compute, targets)
        streams.submit(stream, streams.Work(self.name, reads, spans_of(changed), replay))
        return results

    def _for_the_host(self, value):
        if isinstance(value, torch.device):
            return CPU
        if isinstance(value, torch.Generator):
            return None
        if not isinstance(value, Tensor):
            return value
        if value.is_cpu and value.dim() == 0 and self.name != "copy_":
            return value.clone()  # a kernel takes it by value, so a replay does not see it change
        return on_host(value)


def _device_of(tensors, kwargs):
    for tensor in tensors:
        if tensor.is_cuda:
            return tensor.device
    device = kwargs.get("device")
    has_index = device is not None and device.index is not None
    return device if has_index else torch.device("cuda", torch.cuda.current_device())


def _before_writing(stream, tensors):
    if runtime.capture_of(stream):
        with_values = filter(dry.has_values, tensors) if runtime.IS_DRY else tensors
        streams.before_writing(stream, spans_of(with_values))


def _store(results, targets):
    for result, target in zip(tensors_in(results), targets, strict=True):
        if target is None:
            continue
        if result.is_meta:
            dry.make_up_values(target)
        else:
            target.copy_(result)


def _replay(compute, targets):
    _store(compute(), targets)
