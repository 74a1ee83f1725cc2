"""From files to labelled tokens, in this order: `records`, `messages`, `template`, `spans`, `labels`."""
