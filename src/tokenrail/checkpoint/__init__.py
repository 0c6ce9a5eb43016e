"""A model's files: in a folder, on the hub, or as one GGUF file."""
