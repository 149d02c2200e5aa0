"""One thin click command for each DVC stage: files in, files out."""
