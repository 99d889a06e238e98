"""Products in half precision, as tensor cores compute them: the sums are float32, and only the result is rounded.

The 3x3 convolutions are most of a step's time, so they go by detkit's Winograd for CPUs, whose error is far below that
rounding. Convolutions in float32 stay torch's own.
"""

from types import SimpleNamespace

import torch

from tests.simulated_gpu.device.tensors import map_tensors, tensors_in

HALF_TYPES = (torch.float16, torch.bfloat16)


def in_float32(function, quicker=None):
    """`function` for all dtypes. For half precision, `quicker` may take the widened arguments, or return None."""

    def call(*args, **kwargs):
        dtypes = {tensor.dtype for tensor in tensors_in(args) if tensor.is_floating_point()}
        if len(dtypes) > 1:
            raise RuntimeError(f"expected all tensors to have one dtype, but got {dtypes}")
        dtype = args[0].dtype
        if dtype not in HALF_TYPES or args[0].is_meta or "out" in kwargs:
            return function(*args, **kwargs)

        widened = map_tensors(torch.Tensor.float, args)
        results = quicker(*widened) if quicker else None
        if results is None:
            results = function(*widened, **kwargs)
        return map_tensors(lambda tensor: tensor.to(dtype), results)

    return call


def winograd_forward(input, weight, padding, stride, dilation, groups, *_):
    winograd = _winograd_for(input, weight, padding, stride, dilation, groups)
    return winograd.conv3x3(input, weight, None) if winograd else None


def winograd_backward(gradient, input, weight, _bias_size, stride, padding, dilation, transposed, _, groups, wanted):
    winograd = _winograd_for(input, weight, padding, stride, dilation, groups)
    if not winograd or transposed:
        return None
    # A kernel runs beneath autograd, which therefore cannot make this call.
    context = SimpleNamespace(saved_tensors=(input, weight), needs_input_grad=wanted)
    gradients = winograd._Convolution.backward(context, gradient)
    return tuple(one if is_wanted else None for one, is_wanted in zip(gradients, wanted, strict=True))


def _winograd_for(input, weight, padding, stride, dilation, groups):
    """detkit's module, if it suits this convolution."""
    from detkit.ops.cpu import winograd  # not at the top, where detkit may be in the middle of importing torch

    is_plain_3x3 = weight.shape[2:] == (3, 3) and {*padding, *stride, *dilation, groups} == {1}
    has_its_layout = input.is_contiguous(memory_format=torch.channels_last)
    return winograd if is_plain_3x3 and has_its_layout and winograd.is_worthwhile(input, weight) else None
