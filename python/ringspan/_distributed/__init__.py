"""Communication between ranks. Nothing here knows of masks, plans or models."""
