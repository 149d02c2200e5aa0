"""The path from one agent to another: gates, quantization, the link model, protocols and channels."""
