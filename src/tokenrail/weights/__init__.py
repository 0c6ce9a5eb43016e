"""One description of a decoder, the loaders that fill it, and the packing of its weights."""
