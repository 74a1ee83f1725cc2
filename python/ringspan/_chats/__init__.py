"""From files to labelled tokens, in this order: `folders`, `records`, `marks`, `messages`, `template`,
`omissions`, `spans`, `labels`."""
