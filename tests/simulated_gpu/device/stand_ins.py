"""The ops that the CPU lacks, or would compute otherwise than a GPU."""

import torch

from tests.simulated_gpu.device.half_precision import in_float32, winograd_backward, winograd_forward

aten = torch.ops.aten
# The CPU has these, but is slow at them in half precision.
IN_FLOAT32 = {"mm", "addmm", "bmm", "baddbmm", "native_group_norm", "native_group_norm_backward"}


def function_for(op, name):
    """What computes a CUDA op on the CPU."""
    if name in IN_FLOAT32:
        return in_float32(op)
    return STAND_INS.get(name, op)


def convolution(input, weight, padding, stride, dilation, groups, *_):
    output = aten.convolution(input, weight, None, stride, padding, dilation, False, [0, 0], groups)
    return _in_cudnns_layout(output, input, weight)


def transposed_convolution(input, weight, padding, output_padding, stride, dilation, groups, *_):
    output = aten.convolution(input, weight, None, stride, padding, dilation, True, output_padding, groups)
    return _in_cudnns_layout(output, input, weight)


def _in_cudnns_layout(output, *operands):
    has_channels_last = any(one.stride(1) == 1 and one.stride(0) != one.shape[1] for one in operands)
    return output.contiguous(memory_format=torch.channels_last) if has_channels_last else output


def batch_norm(input, *others):
    reserve = input.new_empty(0, dtype=torch.uint8)
    return *aten.native_batch_norm(input, *others), reserve


def batch_norm_backward(input, gradient, weight, mean, variance, saved_mean, saved_variance, eps, _reserve):
    statistics = mean, variance, saved_mean, saved_variance
    return aten.native_batch_norm_backward(gradient, input, weight, *statistics, True, eps, [True] * 3)


def widening(softmax):
    """Only on a GPU can a softmax take half precision and give float32."""
    return lambda input, dim, half_to_float: softmax(input.float() if half_to_float else input, dim, False)


def attention(query, key, value, bias, _needs_log_sum, dropout=0.0, is_causal=False, *, scale=None):
    if dropout or is_causal:
        raise NotImplementedError("the simulated GPU's attention has neither dropout nor a causal mask")
    scores = _scores(query, key, bias, scale)
    output = scores.softmax(-1) @ value.float()
    seed = query.new_zeros((), dtype=torch.int64)
    offset = query.new_zeros((), dtype=torch.int64)
    return _tokens_first(output, query.dtype), scores.logsumexp(-1), seed, offset


def attention_backward(
    gradient, query, key, value, bias, _output, _log_sum, _seed, _offset, _dropout, wanted, *_, scale=None
):
    weights = _scores(query, key, bias, scale).softmax(-1)
    for_weights = gradient.float() @ value.float().mT
    for_scores = aten._softmax_backward_data(for_weights, weights, -1, torch.float32)
    for_query = for_scores @ key.float() * _scale(query, scale)
    for_key = for_scores.mT @ query.float() * _scale(query, scale)
    for_value = weights.mT @ gradient.float()
    for_bias = for_scores.to(bias.dtype) if bias is not None and wanted[3] else None
    return *(_tokens_first(one, query.dtype) for one in (for_query, for_key, for_value)), for_bias


def _scores(query, key, bias, scale):
    scores = query.float() @ key.float().mT * _scale(query, scale)
    return scores if bias is None else scores + bias


def _scale(query, scale):
    return query.shape[-1] ** -0.5 if scale is None else scale


def _tokens_first(tensor, dtype):
    """[B, heads, tokens, C], laid out in memory as the GPU's kernel leaves it."""
    return tensor.transpose(1, 2).to(dtype).contiguous().transpose(1, 2)


STAND_INS = {
    "cudnn_convolution": in_float32(convolution, winograd_forward),
    "convolution_backward": in_float32(aten.convolution_backward, winograd_backward),
    "cudnn_convolution_transpose": in_float32(transposed_convolution),
    "cudnn_batch_norm": batch_norm,
    "cudnn_batch_norm_backward": batch_norm_backward,
    "_softmax": widening(aten._softmax),
    "_log_softmax": widening(aten._log_softmax),
    "_scaled_dot_product_efficient_attention": attention,
    "_scaled_dot_product_efficient_attention_backward": attention_backward,
}
