"""One reader for each annotation format, and the COCO and YOLO writers.

A reader only parses. It feeds categories, images and objects to a `Builder`, which applies the
config's class rules and packs them into `Annotations`. Finding the images and checking the geometry
come later, and are the same for all formats.

To add a format:

1. Add its name to `Format` in `detkit.config.schema`, so that `data.format` can choose it.
2. Write a module here with `read(labels, builder)`; `createml.py` is a short example. Call
   `builder.new_image` for each image, `builder.category_named` for each class, and
   `builder.add_object` with an `Entry` for each object. Parse values with `common.values`, inside
   `with builder.noting(...)`: a bad record then becomes a finding, and the reading goes on.
   Geometry that you leave out must become a finding too.
3. List that function in `READERS`, in `readers.py`. If a file's records may name their own split,
   see `SUBSET_READERS` there.
4. Teach `recognise.format_of` how its files start, and take it out of the unsupported formats there.
5. Tell discovery how its files are laid out, in `discovery/search.py`: in `MAY_HOLD_A_SPLIT` if one
   file may hold a whole split, and in `MAY_BE_PER_IMAGE` if each image may have its own. If it
   always has, add it to `ALWAYS_PER_IMAGE` in `label_files.py` too. If it does not say what a box's
   four numbers mean, add it to `BARE_BOXES` there.
6. Add a writer to `WRITERS` in `tests/data/writers.py`. The tests of layouts, encodings and
   damaged files then run on it. Describe the format in `docs/data.md`.
"""
