"""Templates and tokenizers, as routers run them and agents try them out."""
