"""Sockets, uvicorn, middleware, bodies and responses. Nothing here knows a dialect."""
