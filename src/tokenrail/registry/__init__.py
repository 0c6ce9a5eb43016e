"""The hooks, and the plugins that implement them."""
