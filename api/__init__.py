"""The HTTP API: the FastAPI application, its routes and its middleware."""
