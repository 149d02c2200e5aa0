"""The schema of `params.yaml`, its validation messages and its presets."""
