"""Writes a policy without its system, as a folder or as an ONNX model, and reads the folder."""
