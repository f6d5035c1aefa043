"""The stdio transport: one JSON-RPC message a line, on descriptors that nothing else can reach."""
