"""The size that a batch's images are padded to."""

from detkit.config.model import InputConfig
from detkit.structures.masks import Size

PAD_TO = 32  # the backbone's coarsest stride


def padded(size: Size) -> Size:
    return _round_up(size[0]), _round_up(size[1])


def padded_to_few_shapes(size: Size, config: InputConfig) -> Size:
    """For training on a GPU, where cuDNN plans, the allocator fragments and torch.compile guards by shape.

    Each side goes up to the next rung of a ladder. The configured short and long sides are rungs, since most
    batches have them: at 800 to 1333 px, the ladder is ..., 544, 672, 800, 832, 960, 1088, 1216, 1344, ...
    """
    short, long, step = _round_up(config.short_side), _round_up(config.max_side), _round_up(config.short_side // 8)

    def rung(side: int) -> int:
        anchor = short if side <= short else long
        return anchor - (anchor - side) // step * step

    return rung(size[0]), rung(size[1])


def _round_up(side: int) -> int:
    return -(-side // PAD_TO) * PAD_TO
