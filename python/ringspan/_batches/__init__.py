"""Reading a collated batch, in any of its usual forms, as packed documents. Nothing here knows of ranks."""
