# MOVED
from detkit.data.formats.coco import category_rows  # noqa
from detkit.data.formats.coco import is_written_coco  # noqa
from detkit.data.formats.coco import write_coco  # noqa
from detkit.data.formats.coco import write_section  # noqa
