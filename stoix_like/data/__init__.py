"""Turns a dataset's episodes into batches of sequences, in bounded memory."""
