"""The networks that all agents share. They do not read or write files."""
