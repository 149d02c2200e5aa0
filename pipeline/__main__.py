"""`python -m pipeline` is the `parley` command."""

from pipeline.cli import OWN_PROCESS, main

main(obj=OWN_PROCESS)
