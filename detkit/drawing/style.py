"""How the objects of a scene are drawn, so that a dense one can still be read."""

from typing import Literal, NamedTuple

DENSE = 30  # objects in an image
DENSE_IN_ONE_CLASS = 10  # captions that all say the same are worth less


class Style(NamedTuple):
    """What the user has chosen. The scene decides what is None."""

    colours: Literal["class", "object"] | None = None
    outlines: bool | None = None  # masks as outlines alone, without a fill or a box
    captions: bool | None = None

    def for_scene(self, objects: int, classes: int, has_masks: bool, has_tracks: bool) -> "Style":
        """With one class, its colour says nothing, and neighbours of one colour merge.

        In a dense scene `captions` stays None: each class gets one, which says what its objects are.
        """
        is_dense = objects >= (DENSE_IN_ONE_CLASS if classes == 1 and not has_tracks else DENSE)
        return Style(
            self.colours or ("object" if classes == 1 and objects > 1 and (has_masks or is_dense) else "class"),
            is_dense if self.outlines is None else self.outlines,
            True if self.captions is None and not is_dense else self.captions,
        )
