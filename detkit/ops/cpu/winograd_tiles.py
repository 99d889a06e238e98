# MOVED
from detkit.ops.cpu.winograd import TILES_AT_ONCE  # noqa
from detkit.ops.cpu.winograd import OUTSIDE  # noqa
from detkit.ops.cpu.winograd import Tiles  # noqa
from detkit.ops.cpu.winograd import Layout  # noqa
from detkit.ops.cpu.winograd import Chunk  # noqa
from detkit.ops.cpu.winograd import chunks  # noqa
from detkit.ops.cpu.winograd import swap_memory_order  # noqa
from detkit.ops.cpu.winograd import _layout  # noqa
from detkit.ops.cpu.winograd import _mosaic  # noqa
from detkit.ops.cpu.winograd import _tile_count  # noqa
from detkit.ops.cpu.winograd import _tiles_along  # noqa
from detkit.ops.cpu.winograd import _flatten_tiles  # noqa
from detkit.ops.cpu.winograd import _tiles  # noqa
