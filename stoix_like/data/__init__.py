"""The loader: from a dataset's episodes to batches of windows, in bounded memory."""
