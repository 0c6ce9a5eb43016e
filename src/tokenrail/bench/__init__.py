"""The measurements behind `tokenrail bench`."""
