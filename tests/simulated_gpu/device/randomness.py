"""Lets the CPU's random kernels draw from a GPU's generator, so that seeds act as they do on a GPU."""

import torch

OFFSET_STEP = 4  # torch wants a multiple of this


def draws_numbers(op, name):
    # Attention is tagged for its dropout, which the stand-in lacks.
    return torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name


def drawing_from(generator, compute):
    """`compute`, with numbers that depend on `generator` alone. Each call advances it, but a capture does not."""

    def draw():
        hosts_state = torch.get_rng_state()
        if not torch.cuda.is_current_stream_capturing():
            offset = generator.get_offset()
            generator.set_offset(offset + OFFSET_STEP)
            torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)))
        try:
            return compute()
        finally:
            torch.set_rng_state(hosts_state)

    return draw
