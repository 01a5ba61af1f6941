"""The run folder: save, checkpoint, load."""
