"""The speed of requests to a server, and of our own server."""
