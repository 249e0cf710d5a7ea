"""TLS between the services: their certificates, and ports that take it beside plain HTTP."""
