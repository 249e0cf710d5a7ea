"""HTTP serving that both ports share: connections, exchanges and errors."""
