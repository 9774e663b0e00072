"""One set of rules, over relative paths, for what is data and for its split: in folders, globs and archives alike."""
