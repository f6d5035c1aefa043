"""The operations of an OpenAPI or Swagger document, as tools."""
