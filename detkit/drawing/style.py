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
        """With one class, its colour and its name say nothing, and neighbours of one colour merge.

        In a dense scene of several classes `captions` stays None: each class gets one, as the key to its colour.
        """
        is_dense = objects >= (DENSE_IN_ONE_CLASS if classes == 1 and not has_tracks else DENSE)
        captions = self.captions
        if captions is None and not (is_dense and classes > 1):
            captions = not is_dense
        return Style(
            self.colours or ("object" if classes == 1 and objects > 1 and (has_masks or is_dense) else "class"),
            is_dense if self.outlines is None else self.outlines,
            captions,
        )
