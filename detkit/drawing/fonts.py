# MOVED
from detkit.drawing.captions import Font  # noqa
from detkit.drawing.captions import BUNDLED_FONT  # noqa
from detkit.drawing.captions import FONT_FOLDERS  # noqa
from detkit.drawing.captions import NO_CHARACTER  # noqa
from detkit.drawing.captions import text_and_font  # noqa
from detkit.drawing.captions import _font  # noqa
from detkit.drawing.captions import _font_file_for  # noqa
from detkit.drawing.captions import _system_fonts  # noqa
from detkit.drawing.captions import _plainest_first  # noqa
from detkit.drawing.captions import _can_write  # noqa
