"""The subcommands that are not stages."""
