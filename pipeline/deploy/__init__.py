"""A trained team outside the pipeline: `load_team` and the ONNX export."""
