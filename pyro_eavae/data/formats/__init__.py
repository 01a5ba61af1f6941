"""One file for each file format, with its reader and its writer.

Each has `read(file, channels)`, which yields `Stack`s, and `write(path, revision)`. A format that cannot hold floats
may have `metadata(file)`, for the TIFF that holds them in its place. `io.py` picks the format, so a new one is added
there. `metadata.py` has the rule for what a writer may carry.
"""
