"""Grammar back ends: what computes the masks. Each is registered through the plugin hook."""
