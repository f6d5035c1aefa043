"""stdio and HTTP: the layers that carry messages to and from the SDK's server."""
