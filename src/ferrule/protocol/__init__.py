"""The handlers on the SDK's server, for both eras."""
